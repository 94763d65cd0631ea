"""Qwen2.5-Omni on AWS Trainium."""
