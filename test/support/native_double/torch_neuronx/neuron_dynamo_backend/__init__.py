"""The Dynamo back end `neuron`."""
