"""The weights that a model runs on: where each part is, whether the files have changed, and fingerprints."""
