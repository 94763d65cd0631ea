"""The rank processes and their weights, which `cpu` and `neuron-native` share."""
