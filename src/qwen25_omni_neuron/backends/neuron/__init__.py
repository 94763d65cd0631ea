"""Trainium on SDK 2.31, through NxD. `neuron_native` shares its `compiler`, `cores` and `sdk`."""
