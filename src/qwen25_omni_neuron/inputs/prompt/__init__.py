"""Turns a conversation into tokens, positions and encoder inputs."""
