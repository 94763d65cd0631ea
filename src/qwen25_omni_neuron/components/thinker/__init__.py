"""The Thinker: the language model."""
