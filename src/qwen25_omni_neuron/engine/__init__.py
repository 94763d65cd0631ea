"""Compiling, loading, and advancing requests one graph call at a time."""
