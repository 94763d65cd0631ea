"""Decodes video, and chooses its frames."""
