"""The `cuda` back end without a GPU: on `meta` tensors, and against a strict double of `torch.cuda`."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qwen25_omni_neuron import CompiledModelError, EngineError, InputError, Omni, compile_model
from qwen25_omni_neuron.backends.cuda.backend import CudaBackend
from qwen25_omni_neuron.backends.cuda.primitives import fused
from qwen25_omni_neuron.backends.protocol import FEW_SEQS, GraphCall, GraphSpec, tensor_spec
from qwen25_omni_neuron.backends.pytorch.loading import load_rank
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.compilation.memory import device_memory
from qwen25_omni_neuron.components.catalog import CATALOG
from qwen25_omni_neuron.components.settings import make_settings
from qwen25_omni_neuron.components.vocoder import graph as vocoder_graph
from qwen25_omni_neuron.components.vocoder import windowed
from qwen25_omni_neuron.diagnostics.doctor.gpu import NEEDED_GB
from qwen25_omni_neuron.diagnostics.verify import verify_model
from qwen25_omni_neuron.layers.collectives import Collectives
from qwen25_omni_neuron.progress import Progress, ignore
from support.builds import CONTEXT, SMALL, TALKER_CONTEXT, user
from support.cuda_double import installed_gpu
from support.measures import snr_db
from support.media import picture, sound
from support.shared import real_checkpoint

TEXT_ONLY = {**SMALL, "backend": "cuda", "components": ["thinker"]}
SHALLOW = {
    "thinker": {"num_hidden_layers": 1},
    "talker": {"num_hidden_layers": 1},
    "vision": {"depth": 2, "fullatt_block_indexes": (1,)},
    "audio": {"encoder_layers": 1},
    "dit": {"num_hidden_layers": 3, "look_backward_layers": (0,), "look_ahead_layers": (1,)},
}


class OneDevice(TorchDispatchMode):
    """Refuses a tensor of the host, other than a scalar. `meta` itself refuses whatever reads a value."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = filter(torch.is_tensor, tree_leaves((args, kwargs, result)))
        assert all(each.is_meta or not each.ndim for each in tensors), f"{func} has a tensor of the host"
        return result


def run_on_meta(spec, buckets):
    def blanks(_):
        return spec.build().named_parameters()

    module = load_rank(spec, blanks, 0, Collectives(), swap=fused, device="meta")
    for bucket in buckets:
        arguments = [
            torch.empty(each.shape, dtype=each.dtype, device="meta") for each in spec.buckets[bucket]
        ]
        with OneDevice():
            assert all(output.is_meta for output in module(*arguments))


@pytest.fixture(scope="module")
def real():
    config = open_checkpoint(real_checkpoint("7b"), weights=False).config
    return config, make_settings(config, backend="cuda", speech_dtype="bfloat16")


@pytest.mark.parametrize("name", SHALLOW)
def test_every_graph_of_the_7b_stays_on_its_device(real, name):
    config, settings = real
    spec = CATALOG[name].spec(replace(config.of(name), **SHALLOW[name]), settings)
    run_on_meta(spec, spec.buckets)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_vocoder_of_the_7b_stays_on_its_device(real, dtype):
    spec = vocoder_graph.vocoder_spec(real[0].of("vocoder"), dtype)
    shortest, *_, longest = spec.buckets
    run_on_meta(spec, [shortest, longest])


class Toy(nn.Module):
    def __init__(self, work, collectives):
        super().__init__()
        self.weight, self.work = nn.Parameter(torch.empty(3)), work

    def forward(self, x):
        return (self.work(x) * self.weight,)


def toy_spec(work):
    return GraphSpec("toy", 1, partial(Toy, work), {"only": (tensor_spec(torch.float32, 3),)})


def load_toy(work):
    backend = CudaBackend({}, None, Progress(False))
    return backend.load(toy_spec(work), lambda _: iter([("weight", torch.full([3], 2.0))]), None, ignore)


def test_the_check_on_meta_refuses_a_tensor_of_the_host():
    with pytest.raises(AssertionError, match="has a tensor of the host"):
        run_on_meta(toy_spec(lambda x: x[torch.arange(3)]), ["only"])


@pytest.mark.parametrize(
    ("work", "refusal"),
    [
        (lambda x: x * x.sum().item(), "capturing"),
        (lambda x: x + torch.ones(3).to(x.device), "capturing"),
        (lambda x: x + torch.ones(3), "same device"),
    ],
)
def test_the_double_refuses_what_a_gpu_does(work, refusal):
    with installed_gpu(), pytest.raises(EngineError, match=refusal):
        load_toy(work)


def test_a_graph_that_returns_nan_is_refused_with_a_cure_that_a_gpu_has():
    with installed_gpu(), pytest.raises(CompiledModelError, match=r"only returns NaN.*float32 as --dtype"):
        load_toy(lambda x: x * torch.nan)


def test_calls_are_queued_without_waiting_and_each_keeps_its_own_result():
    with installed_gpu() as gpu:
        graph = load_toy(torch.neg)
        with gpu.lock:  # the GPU is busy
            calls = [graph(GraphCall("only", (torch.full([3], value),), rows=(2,))) for value in (1.0, 5.0)]
            assert not any(call.done() for call in calls)
        assert [call.result()[0].tolist() for call in calls] == [[-2, -2], [-10, -10]]


@pytest.mark.parametrize(
    "windows",
    [pytest.param([24, 48, 72, 82], marks=pytest.mark.slow), pytest.param(None, marks=pytest.mark.full_size)],
    ids=["few windows", "all windows"],
)
def test_a_picture_and_a_recording_get_the_spoken_reply_of_cpu_and_verify_passes(
    standin, omni, tmp_path, monkeypatch, windows
):
    for module in (vocoder_graph, windowed) if windows else ():  # the double takes seconds for each
        monkeypatch.setattr(module, "window_sizes", lambda _: windows)
    messages = user({"type": "image", "image": picture()}, {"type": "audio", "audio": sound()}, "What is it?")
    options = {"voice": "Ethan", "seed": 1, "max_new_tokens": 6, "max_speech_tokens": 54}
    buckets = SMALL["buckets"] | {
        "talker_steps": [(1, TALKER_CONTEXT)],
        "vision": [256],
        "dit_steps": [(2, 3)],
    }
    with installed_gpu():
        folder = compile_model(standin, tmp_path, **{**SMALL, "backend": None, "buckets": buckets})
        assert json.loads((folder / "manifest.json").read_text())["settings"]["backend"] == "cuda"
        with Omni.load(folder, progress=False) as on_gpu:
            *_, ours = on_gpu.stream(messages, speech_quality="live", **options)
            assert on_gpu.engine.health().device_seconds["vocoder"] > 0
            report = verify_model(on_gpu.engine.model, Progress(False))
    *_, expected = omni.stream(messages, speech_quality="live", **options)
    assert (ours.token_ids, ours.codes) == (expected.token_ids, expected.codes)
    assert snr_db(ours.audio, expected.audio) > 90
    assert [each.status for each in report.results] == ["passed"] * 6, str(report)
    assert {check.case for check in report.results[-1].checks} == {"gpu_float32"}


def test_a_failure_on_the_gpu_stops_the_engine_and_keeps_its_cause(standin, tmp_path):
    with (
        installed_gpu() as gpu,
        Omni.load(compile_model(standin, tmp_path, **TEXT_ONLY), progress=False) as omni,
    ):
        gpu.failure = RuntimeError("CUDA error: an illegal memory access was encountered")
        with pytest.raises(EngineError, match=r"failed while running thinker prefill.*doctor") as caught:
            omni.generate(user("Hi"))
        assert (caught.value.code, caught.value.__cause__) == ("device_error", gpu.failure)
        assert "illegal memory access" in omni.engine.health().problem


@pytest.mark.parametrize(("built_for", "cause"), [("12.8", "nvidia-smi"), (None, "built without CUDA")])
def test_without_a_gpu_compiling_and_loading_name_the_cure(standin, tmp_path, monkeypatch, built_for, cause):
    with installed_gpu():
        folder = compile_model(standin, tmp_path / "built", **TEXT_ONLY)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    for attempt in (
        partial(compile_model, standin, tmp_path / "new", **TEXT_ONLY),
        partial(Omni.load, folder),
    ):
        with pytest.raises(InputError, match=f"needs an NVIDIA GPU.*{cause}.*--backend cpu") as caught:
            attempt()
        assert caught.value.code == "no_gpu"
    assert not (tmp_path / "new").exists()


def test_too_little_memory_is_named_at_the_compile_and_at_the_load(standin, tmp_path):
    with installed_gpu(memory=10**9), pytest.raises(InputError, match=r"a GPU's 1 GB.*--max-num-seqs.*3B"):
        compile_model(standin, tmp_path, **TEXT_ONLY)
    with installed_gpu() as gpu:
        folder = compile_model(standin, tmp_path, **TEXT_ONLY)
        gpu.used = gpu.memory - 10**6  # by another process
        with pytest.raises(EngineError, match=r"out of memory while loading the thinker.*nvidia-smi"):
            Omni.load(folder, progress=False)


def test_doctor_asks_for_the_memory_that_the_budget_gives_the_7b(real):
    with installed_gpu():
        memory = device_memory(real[0], make_settings(real[0], backend="cuda", max_num_seqs=FEW_SEQS))
    assert "vocoder" in memory.components and NEEDED_GB - 1 < memory.total / 1e9 <= NEEDED_GB


@pytest.mark.parametrize(
    ("settings", "refusal"),
    [
        ({"backend": "cuda", "tensor_parallel_size": 2}, "one GPU.*replica"),
        ({"backend": "neuron", "place": {"dit": "cuda"}}, "both Trainium and a GPU"),
    ],
)
def test_settings_that_one_gpu_cannot_run_are_refused(standin, settings, refusal):
    with pytest.raises(InputError, match=refusal):
        make_settings(open_checkpoint(standin).config, max_model_len=CONTEXT, **settings)
