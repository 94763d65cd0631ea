"""BigVGAN: mel frames in, samples out. It runs on the host."""
