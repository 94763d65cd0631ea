"""Small graphs with one planted fault each. They live here because the lowering process must import them."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from qwen25_omni_neuron.backends.protocol import GraphSpec, tensor_spec
from qwen25_omni_neuron.layers.linear import weight

ENDINGS = {
    "f64": lambda x: x * (x > 0.5),
    "sort": lambda x: x.sort().values,
    "topk": lambda x: x * x.topk(2).values.sum(),
    "argmax": lambda x: x * x.argmax(-1, keepdim=True),
    "cumsum": lambda x: x.cumsum(-1),
    "infinity": lambda x: torch.where(x > torch.zeros_like(x), x, torch.full_like(x, -torch.inf)),
    "host_tensor": lambda x: x + torch.arange(8.0).to(x.device),
    "int64_output": lambda x: x.long(),
    "split_by_list": lambda x: x.split([5, 3], dim=1)[1],
    "split_function": lambda x: torch.split(x, split_size_or_sections=(5, 3), dim=1)[1],
    "split_with_sizes": lambda x: x.split_with_sizes([5, 3], 1)[1],
    "early_gelu": F.gelu,
    "narrow_gelu": lambda x: F.gelu(x.bfloat16()),
    "sound": lambda x: F.gelu(x.tensor_split([5], dim=1)[1].split(2, dim=1)[1]),
    "raises": lambda x: x.view(7),
    "tanh_gelu": lambda x: F.gelu(x, approximate="tanh"),
    "host_fallback": lambda x: x * x.median(),  # torch-xla has no lowering for it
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
        before = self.cache
        if self.fault == "in_place":
            self.cache.add_(x)
        elif self.fault == "growing_state":
            self.cache = torch.cat([self.cache, x])
        elif self.fault == "read_through_a_view":
            before = self.cache.flatten() + x.flatten()
            self.cache, before = before.view(2, 8), (2 * before).view(2, 8)
        elif self.fault != "unwritten_state":
            self.cache = self.cache + x
        if self.fault == "no_output":
            return ()
        read = self.cache if self.fault == "read_after_write" else before
        return (ENDINGS.get(self.fault, torch.relu)(x * read),)


class Starred(Planted):
    def forward(self, *inputs):
        return super().forward(*inputs)


def planted(fault):
    extra = tensor_spec(torch.int64 if fault == "int64_input" else torch.int32, 8)
    bucket = {"dotted_tag": "a.b", "reserved_tag": "forward"}.get(fault, "only")
    module = partial(Starred if fault == "starred" else Planted, fault)
    return GraphSpec(fault, 4, module, {bucket: (tensor_spec(torch.float32, 2, 8), extra)})


class SecondPart(nn.Module):
    def __init__(self, method, collectives):
        super().__init__()
        self.method = method

    def forward(self, x):
        return ((x.split([5, 3], dim=1) if self.method == "split" else x.tensor_split([5], dim=1))[1],)


def second_part(method):
    """The last three of eight columns, taken with "split" or with "tensor_split"."""
    return GraphSpec(method, 4, partial(SecondPart, method), {"only": (tensor_spec(torch.float32, 2, 8),)})
