"""From chat messages to tokens, positions and encoder inputs."""
