"""Decodes and sizes pictures."""
