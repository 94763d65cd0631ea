"""Turns graphs into HLO with torch-xla, the front end of the Neuron compiler."""
