"""BigVGAN: mel frames in, samples out. It runs on the host, or on a GPU beside the DiT."""
