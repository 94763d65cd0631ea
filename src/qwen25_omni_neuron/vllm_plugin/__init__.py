"""The Thinker, text only, behind vLLM and its Neuron plugin."""
