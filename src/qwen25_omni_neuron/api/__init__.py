"""The Python API: thin clients of the engine."""
