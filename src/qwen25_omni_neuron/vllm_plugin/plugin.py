"""The `vllm.general_plugins` entry point. Every vLLM process loads it, so it imports nothing of Neuron's."""

ARCHITECTURE = "OmniThinkerForCausalLM"


def register() -> None:
    """vLLM only asks this class what the model can do: text in, text out. The worker builds the model."""
    from vllm import ModelRegistry

    if ARCHITECTURE not in ModelRegistry.get_supported_archs():
        ModelRegistry.register_model(ARCHITECTURE, "vllm.model_executor.models.qwen2:Qwen2ForCausalLM")
