from neuronx_distributed_inference.models.config import NotModelled


class LoraServingConfig(NotModelled):
    pass
