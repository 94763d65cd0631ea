"""Times a compiled folder, alone or against transformers. docs/performance.md has our figures."""
