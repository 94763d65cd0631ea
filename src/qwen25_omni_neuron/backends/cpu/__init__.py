"""The graphs in PyTorch on the host, at any TP degree."""
