"""Runs files of requests in OpenAI's Batch format."""
