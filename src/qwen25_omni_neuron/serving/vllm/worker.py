"""An alias for `--worker-cls`. Only vLLM imports it."""

from pkgutil import resolve_name

OmniThinkerWorker = resolve_name("qwen25_omni_neuron.vllm_plugin.worker:OmniThinkerWorker")
