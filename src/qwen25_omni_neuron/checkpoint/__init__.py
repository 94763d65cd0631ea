"""Reads Hugging Face checkpoints: the config, the tensors, LoRA adapters and the voices."""
