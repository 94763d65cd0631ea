"""Trainium, through AWS's native PyTorch back end, on SDK 2.33 and later."""
