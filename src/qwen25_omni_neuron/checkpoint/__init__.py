"""What is on disk: Hugging Face checkpoints and compiled folders."""
