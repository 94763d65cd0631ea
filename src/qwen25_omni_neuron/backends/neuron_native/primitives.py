"""The forms of the primitives that a NeuronCore runs. Each gives the result of the one that it replaces."""

import torch.nn.functional as F
from torch import Tensor, nn

from qwen25_omni_neuron.backends.pytorch.in_place import in_place
from qwen25_omni_neuron.layers.norm import RMSNorm


def for_neuron(module: nn.Module, uniform_rows: bool = False) -> nn.Module:
    """Returns the form of a loaded primitive that the SDK compiles best."""
    return HardwareRMSNorm(module) if isinstance(module, RMSNorm) else in_place(module)


class HardwareRMSNorm(nn.Module):
    """`RMSNorm` as the one call that the SDK has a kernel for."""

    def __init__(self, plain: RMSNorm) -> None:
        super().__init__()
        self.weight, self.eps = plain.weight, plain.eps

    def forward(self, x: Tensor) -> Tensor:
        # Widened, as in AWS's own models: the kernel's precision in bfloat16 is not documented.
        return F.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps).to(x.dtype)
