"""The DiT: speech codes in, mel frames out."""
