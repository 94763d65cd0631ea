"""Judges a build's speech by how well the model's own transcription understands it."""
