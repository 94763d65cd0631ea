"""Small graphs with one planted fault each. They live here because the lowering process must import them."""

from functools import partial

import torch
from torch import nn

from qwen25_omni_neuron.backends.protocol import GraphSpec, tensor_spec
from qwen25_omni_neuron.layers.linear import weight

WRONG_SUMS = {
    "f64": lambda x: x * (x > 0.5),
    "sort": lambda x: x.sort().values,
    "topk": lambda x: x * x.topk(2).values.sum(),
    "argmax": lambda x: x * x.argmax(-1, keepdim=True),
    "cumsum": lambda x: x.cumsum(-1),
    "infinity": lambda x: torch.where(x > torch.zeros_like(x), x, torch.full_like(x, -torch.inf)),
    "host_tensor": lambda x: x + torch.arange(8.0).to(x.device),
    "int64_output": lambda x: x.long(),
    "raises": lambda x: x.view(7),
}


class Planted(nn.Module):
    def __init__(self, fault, collectives):
        super().__init__()
        self.fault, self.collectives = fault, collectives
        self.weight = weight(8, 8)
        self.register_buffer("cache", torch.zeros(2, 8))
        if fault == "unused_weight":
            self.spare = weight(8)

    def forward(self, x, extra):
        x = x @ self.weight
        if self.fault != "unused_input":
            x = x + extra.float()
        x = self.collectives.all_reduce(x.bfloat16() if self.fault == "narrow_reduce" else x).float()
        if self.fault == "in_place":
            self.cache.add_(x)
        elif self.fault == "growing_state":
            self.cache = torch.cat([self.cache, x])
        elif self.fault != "unwritten_state":
            self.cache = self.cache + x
        if self.fault == "no_output":
            return ()
        return (WRONG_SUMS.get(self.fault, torch.relu)(x + self.cache[:2]),)


class Starred(Planted):
    def forward(self, *inputs):
        return super().forward(*inputs)


def planted(fault):
    extra = tensor_spec(torch.int64 if fault == "int64_input" else torch.int32, 8)
    bucket = {"dotted_tag": "a.b", "reserved_tag": "forward"}.get(fault, "only")
    module = partial(Starred if fault == "starred" else Planted, fault)
    return GraphSpec(fault, 4, module, {bucket: (tensor_spec(torch.float32, 2, 8), extra)})
