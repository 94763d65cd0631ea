"""The OpenAI-compatible server, its page, and the batch runner."""
