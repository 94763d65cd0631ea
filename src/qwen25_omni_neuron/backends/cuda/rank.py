"""The rank on a GPU. Its calls only queue work on a CUDA stream, so the host goes on while they run."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor, nn

from qwen25_omni_neuron.backends.cuda.primitives import fused
from qwen25_omni_neuron.backends.protocol import GraphCall, GraphSpec, Outputs
from qwen25_omni_neuron.backends.pytorch.rank import Function, Rank

# One for the process, because a capture begins by waiting for the whole GPU, which breaks any other capture.
_queuing = threading.Lock()


class CudaRank(Rank):
    """Replays a CUDA graph for each bucket, between copies from and to pinned memory."""

    device = "cuda:0"
    swap = staticmethod(fused)

    def __init__(self) -> None:
        super().__init__()
        self._stream = torch.cuda.Stream(self.device)
        # All graphs share their working memory, since each one's outputs are copied before the next runs.
        self._pool = torch.cuda.graph_pool_handle()

    def launch(
        self, run: Callable[[GraphCall], Outputs], call: GraphCall
    ) -> tuple[Outputs, torch.cuda.Event]:
        """Queues a call of a function from `load`. Its outputs are filled once the event has happened."""
        with _queuing, torch.cuda.stream(self._stream):
            outputs, filled = run(call), torch.cuda.Event(blocking=True)
            filled.record(self._stream)
        return outputs, filled

    def capture(self, module: nn.Module, spec: GraphSpec) -> Function:
        replays: dict[tuple[torch.Size, ...], Function] = {}

        def forward(*arguments: Tensor) -> Outputs:
            if (shapes := tuple(each.shape for each in arguments)) not in replays:
                replays[shapes] = self._captured(module, tuple(each.to(self.device) for each in arguments))
            return replays[shapes](*arguments)

        return forward

    def upload(self, tensor: Tensor) -> Tensor:
        return _pinned_copy(tensor)  # the graph's replay copies it on

    def download(self, call: GraphCall, outputs: Outputs) -> Outputs:
        return tuple(map(_pinned_copy, call.trimmed(outputs)))

    @torch.no_grad()
    def _captured(self, module: nn.Module, buffers: tuple[Tensor, ...]) -> Function:
        """Returns a function that fills these input buffers, replays the module, and returns the outputs."""
        graph = torch.cuda.CUDAGraph()
        # By default, cuDNN rounds the inputs of a float32 convolution to 10 bits.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            module(*buffers)  # the libraries choose kernels and make workspaces, which a capture may not
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                outputs = module(*buffers)

        def replay(*arguments: Tensor) -> Outputs:
            for buffer, argument in zip(buffers, arguments, strict=True):
                if argument is not buffer:  # a constant is its own buffer
                    buffer.copy_(argument, non_blocking=True)
            graph.replay()
            return outputs

        return replay


def _pinned_copy(tensor: Tensor) -> Tensor:
    """Queues a copy into pinned memory. PyTorch reuses that memory only once its queued copies have ended."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
