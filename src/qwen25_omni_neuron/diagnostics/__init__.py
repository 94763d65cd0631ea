"""The checks and measurements behind `doctor`, `lower`, `verify` and `bench`."""
