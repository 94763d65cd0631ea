"""Builds a compiled folder: the plan, the memory budget, the manifest and the files."""
