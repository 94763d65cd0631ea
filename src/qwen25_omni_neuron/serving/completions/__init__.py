"""`/v1/completions`: a prompt as it is, with no chat template."""
