"""Structured output and tool calls: llguidance says which tokens may come next."""
