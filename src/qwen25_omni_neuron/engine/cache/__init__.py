"""What outlives a request: the blocks of the KV caches, and who may reuse them."""
