"""Static-shape building blocks for one tensor-parallel rank."""
