from torch_neuronx.tracer import Recorder

from neuronx_distributed.context import NxDParallelState


def reduce_from_tensor_model_parallel_region(input_, process_group=None):
    """Sums over the ranks, into `input_`."""
    return _collective("all_reduce", input_)


def gather_from_tensor_model_parallel_region(input_, process_group=None):
    return _collective("all_gather", input_)


def _collective(name, tensor):
    assert NxDParallelState.active, "intra_layer_model parallel group is not initialized"
    assert Recorder.active, "a collective runs only in a trace"
    return Recorder.active.collective(name, tensor, NxDParallelState.active.world_size)
