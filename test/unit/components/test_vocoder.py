import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.qwen2_5_omni.configuration_qwen2_5_omni import Qwen2_5OmniBigVGANConfig
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import Qwen2_5OmniToken2WavBigVGANModel

from qwen25_omni_neuron.checkpoint.config import VocoderConfig
from qwen25_omni_neuron.checkpoint.tensors import TensorShapes
from qwen25_omni_neuron.components.vocoder import network
from qwen25_omni_neuron.components.vocoder.kernels import Filter
from qwen25_omni_neuron.components.vocoder.layers import Convolution
from qwen25_omni_neuron.components.vocoder.runner import WINDOW_FRAMES, Vocoder
from qwen25_omni_neuron.components.vocoder.weights import PREFIX, host_weights
from qwen25_omni_neuron.errors import InputError
from support.measures import snr_db

EXACT_DB = 100


class Reference:
    """transformers' BigVGAN with weights that expose faults. It also serves them as `Tensors`."""

    def __init__(self, **sizes):
        config = Qwen2_5OmniBigVGANConfig(**sizes)
        self.config = VocoderConfig(**{f.name: getattr(config, f.name) for f in fields(VocoderConfig)})
        self.model = Qwen2_5OmniToken2WavBigVGANModel(config).eval().requires_grad_(False)
        generator = torch.Generator().manual_seed(0)
        for name, parameter in self.model.named_parameters():
            parameter.normal_(std=self._deviation(name, parameter), generator=generator)
        self.stored = {PREFIX + name: tensor for name, tensor in self.model.state_dict().items()}

    def _deviation(self, name, parameter):
        if parameter.ndim == 1:
            return 0.1 if name.endswith("bias") else 0.3
        if name.startswith("ups"):
            rate = self.config.upsample_rates[int(name.split(".")[1])]
            return (parameter[:, 0].numel() / rate) ** -0.5
        gain = 0.3 if "convs2" in name else 0.05 if "conv_post" in name else 1
        return gain * parameter[0].numel() ** -0.5

    def shapes(self):
        return TensorShapes("the reference", {name: tuple(t.shape) for name, t in self.stored.items()})

    def read(self, name, *shape):
        assert self.stored[name].shape == shape
        return self.stored[name]

    def vocoder(self, dtype=torch.float32):
        return Vocoder(self.config, self, dtype)

    def __call__(self, mel):
        return self.model(mel.T[None])


@pytest.fixture(scope="module")
def reference():
    return Reference(upsample_initial_channel=128)


@pytest.fixture(scope="module", params=["compiled", "plain"])
def vocoder(request, reference):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "plain":
            patch.setattr(network, "native_library", lambda: None)
        elif not network.native_library():
            pytest.skip("no C compiler")
        return reference.vocoder()


def random_mel(frames):
    """Wide enough to meet both ends of the input clamp."""
    return 4 * torch.randn(frames, 80, generator=torch.Generator().manual_seed(frames)) - 4


def speak(vocoder, *pieces):
    stream = vocoder.stream()
    return torch.cat([*map(stream.push, pieces), stream.finish()])


@pytest.mark.parametrize("frames", [1, 2, 3, 7, WINDOW_FRAMES, 2 * WINDOW_FRAMES + 1])
def test_matches_the_reference(reference, vocoder, frames):
    mel = random_mel(frames)
    samples = speak(vocoder, mel)
    assert samples.dtype == torch.float32
    assert len(samples) == frames * vocoder.samples_per_frame
    assert snr_db(samples, reference(mel)) > EXACT_DB


def test_no_frames_give_no_samples(vocoder):
    assert speak(vocoder).shape == speak(vocoder, random_mel(0)).shape == (0,)
    assert vocoder.stream().preview(random_mel(0)).shape == (0,)


@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.lists(st.integers(0, 3) | st.integers(0, 70), min_size=1, max_size=6).filter(sum))
def test_any_split_gives_the_same_waveform(reference, vocoder, sizes):
    mel = random_mel(sum(sizes))
    assert snr_db(speak(vocoder, *mel.split(sizes)), reference(mel)) > EXACT_DB


@pytest.mark.parametrize(("rates", "kernels"), [([1, 2], [1, 8]), ([3, 4], [3, 6])])
def test_other_shapes_match_a_frame_at_a_time(rates, kernels):
    reference = Reference(
        upsample_initial_channel=16,
        upsample_rates=rates,
        upsample_kernel_sizes=kernels,
        resblock_kernel_sizes=[1, 5],
        resblock_dilation_sizes=[[1, 1, 1], [2, 1, 4]],
    )
    mel = random_mel(30)
    assert snr_db(speak(reference.vocoder(), *mel.split(1)), reference(mel)) > EXACT_DB


@pytest.mark.parametrize(("pushed", "provisional"), [(0, 5), (3, 0), (40, WINDOW_FRAMES + 6)])
def test_a_preview_ends_the_utterance_but_not_the_stream(reference, vocoder, pushed, provisional):
    start, guess, rest = random_mel(pushed), random_mel(provisional), random_mel(9)
    stream = vocoder.stream()
    head = stream.push(start)
    previewed = torch.cat([head, stream.preview(guess)])
    assert snr_db(previewed, reference(torch.cat([start, guess]))) > EXACT_DB
    assert torch.equal(torch.cat([head, stream.push(rest), stream.finish()]), speak(vocoder, start, rest))


def test_samples_leave_as_soon_as_they_are_final(reference, vocoder):
    mel = random_mel(51)
    mel[50] = torch.nan
    untouched = int(reference(mel).isnan().nonzero()[0])
    assert len(vocoder.stream().push(mel[:50])) == untouched
    assert vocoder.reach == 50 - untouched // vocoder.samples_per_frame == 34


def test_memory_does_not_grow_with_length(vocoder, monkeypatch):
    sizes, convolve = [], Convolution.__call__
    monkeypatch.setattr(
        Convolution,
        "__call__",
        lambda self, rows, *rest: sizes.append(len(rows)) or convolve(self, rows, *rest),
    )

    def footprint(frames):
        stream = vocoder.stream()
        stream.push(random_mel(frames))
        return max(sizes), sum(carry.rows.untyped_storage().nbytes() for carry in stream._memory.values())

    assert footprint(2 * WINDOW_FRAMES) == footprint(5 * WINDOW_FRAMES + 3)


def test_threads_share_a_vocoder(reference, vocoder):
    mels = [random_mel(frames) for frames in (40, 41, 42)]
    with ThreadPoolExecutor(len(mels)) as pool:
        results = list(pool.map(lambda mel: speak(vocoder, *mel.split(16)), mels))
    for mel, samples in zip(mels, results, strict=True):
        assert snr_db(samples, reference(mel)) > EXACT_DB


def test_loud_output_is_clamped():
    reference = Reference(upsample_initial_channel=64)
    reference.model.conv_post.weight *= 40
    mel = random_mel(10)
    samples = speak(reference.vocoder(), mel)
    assert samples.abs().max() == 1
    assert snr_db(samples, reference(mel)) > EXACT_DB


def test_runs_without_onednn(reference, monkeypatch):
    mel = random_mel(12)
    expected = reference(mel)
    monkeypatch.setattr(network, "native_library", lambda: None)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    monkeypatch.setattr(torch.ops.mkldnn, "_convolution_pointwise", None, raising=False)
    assert snr_db(speak(reference.vocoder(), *mel.split(5)), expected) > EXACT_DB


def test_a_short_input_does_not_repack_a_bfloat16_filter(capfd):
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        pytest.skip("oneDNN has no bfloat16 on this CPU")
    kernel = Filter(torch.ones(384, 384, 7, dtype=torch.bfloat16))
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        kernel.convolve(torch.ones(32, 384))
    log = capfd.readouterr().out
    # oneDNN writes a packed layout with a capital.
    assert "convolution" in log and not re.search(r"reorder.*src\S*:blocked:[a-z]*[A-Z]", log)


def test_bfloat16_stays_close(reference):
    mel = random_mel(20)
    samples = speak(reference.vocoder(torch.bfloat16), *mel.split(8))
    assert samples.dtype == torch.float32
    assert 35 < snr_db(samples, reference(mel)) < EXACT_DB


def test_every_tensor_is_read_and_shapes_are_enough(reference):
    shapes = reference.shapes()
    assert all(weight.is_meta for weight in host_weights(reference.config, shapes, torch.bfloat16).values())
    assert shapes.used == set(reference.stored)


def test_weights_are_copies(reference):
    stored = {tensor.untyped_storage().data_ptr() for tensor in reference.stored.values()}
    weights = host_weights(reference.config, reference, torch.float32)
    assert stored.isdisjoint(weight.untyped_storage().data_ptr() for weight in weights.values())


@pytest.mark.parametrize(
    "change",
    [
        {"upsample_rates": (5, 3)},
        {"upsample_rates": (4, 3, 2, 2, 2, 2)},
        {"resblock_kernel_sizes": (3, 7, 10)},
        {"resblock_dilation_sizes": ((1, 3),) * 3},
    ],
)
def test_an_unusable_config_is_refused(reference, change):
    with pytest.raises(InputError, match="bigvgan_config"):
        host_weights(replace(reference.config, **change), reference.shapes(), torch.float32)


def test_misuse_of_a_stream_is_refused(vocoder):
    stream = vocoder.stream()
    with pytest.raises(InputError, match=r"\[frames, 80\]"):
        stream.push(random_mel(5).T)
    stream.finish()
    with pytest.raises(InputError, match="has finished"):
        stream.push(random_mel(5))


@pytest.mark.full_size
def test_matches_the_reference_at_real_widths():
    reference = Reference(upsample_initial_channel=1536)
    mel = random_mel(100)
    assert snr_db(speak(reference.vocoder(), *mel.split([30, 70])), reference(mel)) > EXACT_DB
