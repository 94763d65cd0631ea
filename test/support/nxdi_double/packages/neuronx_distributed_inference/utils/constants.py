from neuronx_distributed_inference.models.qwen2.modeling_qwen2 import NeuronQwen2ForCausalLM

MODEL_TYPES = {"qwen2": {"causal-lm": NeuronQwen2ForCausalLM}}
