import os
from contextlib import ExitStack
from unittest import mock

import torch.distributed


class NxDParallelState:
    active = None

    def __init__(
        self,
        world_size=1,
        rank=0,
        tensor_model_parallel_size=1,
        pipeline_model_parallel_size=1,
        context_parallel_size=1,
        expert_model_parallel_size=1,
        lnc_size=None,
    ):
        if world_size != tensor_model_parallel_size:
            raise ValueError("Pass world_size and tensor_model_parallel_size: either alone gives TP=1")
        self.world_size = world_size
        self._patches = ExitStack()

    def __enter__(self):
        assert NxDParallelState.active is None, "the parallel state is already initialized"
        assert not torch.distributed.is_initialized(), "a real process group would set the world size"
        for name in ("all_reduce", "all_gather", "all_gather_into_tensor"):
            refusal = ValueError(f"torch.distributed.{name} does nothing in a trace")
            self._patches.enter_context(mock.patch.object(torch.distributed, name, side_effect=refusal))
        if os.environ.get("NXD_LOG_LEVEL", "info") in ("info", "debug", "trace"):
            print(f"> initializing tensor model parallel with size {self.world_size}")
        NxDParallelState.active = self
        return self

    def __exit__(self, *_):
        NxDParallelState.active = None
        self._patches.close()
