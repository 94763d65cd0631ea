import json
from dataclasses import asdict, dataclass
from pathlib import Path

CONFIG_FILE = "neuron_config.json"
NOT_MODELLED = (
    "quantized",
    "lora_config",
    "is_block_kv_layout",
    "is_prefix_caching",
    "is_chunked_prefill",
    "enable_fused_speculation",
)


class NotModelled:
    def __init__(self, *args, **kwargs):
        raise NotImplementedError(f"the double has no {type(self).__name__}")


class ChunkedPrefillConfig(NotModelled):
    pass


class FusedSpecNeuronConfig(NotModelled):
    pass


@dataclass(kw_only=True)
class OnDeviceSamplingConfig:
    dynamic: bool = False
    deterministic: bool = False
    global_topk: int = 256


@dataclass(kw_only=True)
class NeuronConfig:
    """An unknown key is a TypeError."""

    tp_degree: int
    batch_size: int
    max_context_length: int
    seq_len: int
    torch_dtype: str
    ctx_batch_size: int = 1
    enable_bucketing: bool = False
    is_continuous_batching: bool = False
    padding_side: str = "right"
    on_device_sampling_config: OnDeviceSamplingConfig | None = None
    pa_num_blocks: int | None = None
    pa_block_size: int | None = None
    quantized: bool = False
    lora_config: None = None
    is_block_kv_layout: bool = False
    is_prefix_caching: bool = False
    is_chunked_prefill: bool = False
    enable_fused_speculation: bool = False

    def __post_init__(self):
        if asked := [name for name in NOT_MODELLED if getattr(self, name)]:
            raise NotImplementedError(f"the double has no {asked}")
        assert self.max_context_length <= self.seq_len, "max_context_length cannot be more than seq_len"
        if isinstance(self.on_device_sampling_config, dict):
            self.on_device_sampling_config = OnDeviceSamplingConfig(**self.on_device_sampling_config)


class InferenceConfig:
    def __init__(self, neuron_config, load_config=None, **attributes):
        self.neuron_config = neuron_config
        if load_config is not None:
            load_config(self)
        vars(self).update(attributes)
        missing = [name for name in self.get_required_attributes() if getattr(self, name, None) is None]
        assert not missing, f"Config must define {missing}"

    def get_required_attributes(self):
        return []

    def to_json_string(self):
        return json.dumps(vars(self), default=asdict)

    def save(self, folder):
        Path(folder).mkdir(parents=True, exist_ok=True)
        (Path(folder) / CONFIG_FILE).write_text(self.to_json_string())

    @classmethod
    def load(cls, folder):
        saved = json.loads((Path(folder) / CONFIG_FILE).read_text())
        return cls(NeuronConfig(**saved.pop("neuron_config")), **saved)
