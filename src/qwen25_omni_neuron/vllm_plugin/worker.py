"""vLLM's `--worker-cls`: vllm-neuron's worker, which here knows the Thinker and keeps requests apart."""

from typing import Any

import torch
from neuronx_distributed_inference.utils.constants import MODEL_TYPES
from vllm.v1.sample.logits_processor import build_logitsprocs
from vllm_neuron.worker.neuron_worker import NeuronWorker
from vllm_neuron.worker.neuronx_distributed_model_runner import NeuronxDistributedModelRunner

from qwen25_omni_neuron.vllm_plugin.model import OmniThinkerForCausalLM
from qwen25_omni_neuron.vllm_plugin.plugin import ARCHITECTURE


class OmniThinkerWorker(NeuronWorker):
    """vllm-neuron's worker, with the Thinker registered and our `ModelRunner` in place of its own."""

    def get_neuronx_distributed_model_runner(self, vllm_config: Any, device: torch.device) -> "ModelRunner":
        return ModelRunner(vllm_config=vllm_config, device=device)

    def load_model(self) -> None:
        # vllm-neuron looks a model up by its architecture up to "For", in lower case.
        MODEL_TYPES[ARCHITECTURE.partition("For")[0].lower()] = {"causal-lm": OmniThinkerForCausalLM}
        super().load_model()


class ModelRunner(NeuronxDistributedModelRunner):
    """Gives each request its own sampling settings, on the host or on the device."""

    requests: dict[str, Any]

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        """Adds the logits processors for `min_p`, `logit_bias` and `min_tokens`, which vllm-neuron omits."""
        super().__init__(vllm_config, device)
        self.input_batch.logitsprocs = build_logitsprocs(
            vllm_config, device, is_pin_memory=False, is_pooling_model=False
        )

    def _update_states(self, scheduler_output: Any) -> None:
        """Gives each new seeded request a generator. Without one, the host's sampler ignores `seed`."""
        super()._update_states(scheduler_output)
        for new in scheduler_output.scheduled_new_reqs:
            if new.sampling_params.seed is not None:
                generator = torch.Generator().manual_seed(new.sampling_params.seed % 2**64)
                self.requests[new.req_id].generator = generator
                self.input_batch.generators[self.input_batch.req_id_to_index[new.req_id]] = generator

    def _finalize_continuous_batching_inputs(self, data: Any, is_prefill: bool) -> Any:
        """Hides the requests outside this step, because vllm-neuron makes a sampling row for each."""
        everyone = self.requests
        self.requests = {name: everyone[name] for name in data.request_ids}
        try:
            return super()._finalize_continuous_batching_inputs(data, is_prefill)
        finally:
            self.requests = everyone
