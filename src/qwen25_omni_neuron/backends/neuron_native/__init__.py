"""The `neuron-native` back end, on `torch.compile`."""
