"""The model's parts. Each has a traced graph, its weights, and a host-side runner."""
