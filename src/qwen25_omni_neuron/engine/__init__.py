"""Loads a compiled model, and advances its requests one graph call at a time."""
