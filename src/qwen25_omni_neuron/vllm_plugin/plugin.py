"""The `vllm.general_plugins` entry point. Every vLLM process loads it, so it imports nothing of Neuron's."""

ARCHITECTURE = "OmniThinkerForCausalLM"


def register() -> None:
    """Tells vLLM that the architecture takes and gives text, as Qwen2 does. The worker builds the model."""
    from vllm import ModelRegistry

    if ARCHITECTURE not in ModelRegistry.get_supported_archs():
        ModelRegistry.register_model(ARCHITECTURE, "vllm.model_executor.models.qwen2:Qwen2ForCausalLM")
