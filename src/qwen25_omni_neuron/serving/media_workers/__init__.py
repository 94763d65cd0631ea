"""Reads clients' media away from the server's event loop: threads download it, and processes decode it."""
