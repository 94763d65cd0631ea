"""The encoder of sound."""
