"""Media that has already been encoded, and its file format."""
