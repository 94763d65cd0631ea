"""Times one DiT evaluation against transformers, in one run, and beside the CPU's best matmul rate.

qwen25-omni standin standin --like Qwen/Qwen2.5-Omni-3B
qwen25-omni compile standin compiled --backend cpu
python perf_test/dit_evaluation.py compiled
"""

import argparse
import time
from collections.abc import Callable

import torch
from transformers import Qwen2_5OmniConfig
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import Qwen2_5OmniToken2WavDiTModel

from qwen25_omni_neuron.backends.cpu.host import cpu_name
from qwen25_omni_neuron.components.dit import solver
from qwen25_omni_neuron.components.dit.weights import PREFIX
from qwen25_omni_neuron.components.steps import complete
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.progress import Progress

TIME = 13


def best_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def best_matmul_rate() -> float:
    x, weight = torch.randn(1536, 1024), torch.randn(2048, 1024)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
    routes = [
        lambda: x @ weight.T,
        lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], ""),
    ]
    return 2 * x.numel() * len(weight) / min(best_seconds(route, 20) for route in routes)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("compiled")
parser.add_argument("--frames", type=int, default=912)
arguments = parser.parse_args()

torch.set_grad_enabled(False)
model = Model(arguments.compiled, Progress())
ours, voice, tensors = model.runner("dit"), model.voice("Chelsie"), model.checkpoint.tensors()
config = Qwen2_5OmniConfig.from_pretrained(model.checkpoint.folder).token2wav_config.dit_config
theirs = Qwen2_5OmniToken2WavDiTModel._from_config(
    config, attn_implementation="sdpa", dtype=torch.float32
).eval()
theirs.load_state_dict(
    {name: tensors.read(PREFIX + name, *x.shape) for name, x in theirs.state_dict().items()}
)

codes = torch.randint(0, 8192, (1, arguments.frames // 2))
state = torch.randn(1, arguments.frames, 80)
tiles = ours.prepare_whole(codes[0].tolist(), voice)


def our_velocity() -> torch.Tensor:
    return complete(ours.velocity(tiles, TIME, state[0]))[0]


def their_velocity() -> torch.Tensor:
    embedding = voice.embedding[:, None].expand(-1, arguments.frames, -1)
    guided, unguided = theirs(state, voice.reference_mel, embedding, codes, solver.times()[TIME])
    return guided + 0.5 * (guided - unguided)


expected = their_velocity()
error = (our_velocity() - expected).norm() / (expected - expected.mean()).norm()
our_seconds, their_seconds = best_seconds(our_velocity, 3), best_seconds(their_velocity, 3)
layer_weights = config.hidden_size * (
    4 * config.num_attention_heads * config.head_dim + 2 * config.ff_mult * config.hidden_size
)
needed = 2 * 2 * arguments.frames * config.num_hidden_layers * layer_weights
rate = best_matmul_rate()
print(
    f"{cpu_name()}, {torch.get_num_threads()} threads, {arguments.frames} frames, relative error {error:.1e}"
)
print(
    f"transformers {their_seconds:.2f} s, ours {our_seconds:.2f} s: {their_seconds / our_seconds:.2f} times as fast"
)
print(f"The layers' matmuls take {needed / rate:.2f} s at the best rate, {rate / 1e9:.0f} GFLOP/s.")
model.close()
