"""The one PyTorch rank that `cpu`, `cuda` and `neuron-native` share."""
