"""Text that is to be read aloud."""
