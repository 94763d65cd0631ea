"""The vocoder in overlapping windows, as a GPU runs it, against the one on the host."""

from functools import partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from qwen25_omni_neuron.backends.blocking import DeviceThread
from qwen25_omni_neuron.backends.pytorch.rank import Rank
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.components.calls import complete
from qwen25_omni_neuron.components.vocoder import graph
from qwen25_omni_neuron.components.vocoder.runner import Vocoder
from qwen25_omni_neuron.components.vocoder.windowed import WindowedVocoder
from support.measures import snr_db


@pytest.fixture(scope="module")
def vocoders(standin):
    checkpoint = open_checkpoint(standin)
    config, tensors = checkpoint.config.of("vocoder"), checkpoint.tensors()
    spec = graph.vocoder_spec(config, torch.float32)
    run = Rank().load(spec, partial(graph.rank_weights, config, tensors, torch.float32))
    return WindowedVocoder(DeviceThread().graph(spec, run), config), Vocoder(config, tensors, torch.float32)


def mel_of(codes, seed):
    return torch.randn(2 * codes, 80, generator=torch.Generator().manual_seed(seed)) - 3


@pytest.mark.slow
@settings(max_examples=8)
@given(pieces=st.lists(st.tuples(st.integers(0, 70), st.none() | st.integers(1, 12)), min_size=1, max_size=3))
@example(pieces=[(1, None)])
@example(pieces=[(8, 4), (10, 6), (10, 8), (10, 10)])  # the opening of `live`
@example(pieces=[(47, None), (190, None)])  # between two windows' lengths, and then beyond the longest
def test_any_pieces_give_the_hosts_samples_and_previews(vocoders, pieces):
    def heard(vocoder):
        stream, final, previews = vocoder.stream(), [], []
        for seed, (finished, guessed) in enumerate(pieces):
            provisional = guessed and mel_of(guessed, 9)
            samples, settled = complete(vocoder.advance(stream, mel_of(finished, seed), provisional))
            previews += [torch.cat([*final, samples])] if guessed else []
            final.append(samples[:settled])
        return [*previews, torch.cat([*final, complete(vocoder.finish(stream))])]

    for ours, expected in zip(*map(heard, vocoders), strict=True):
        assert len(ours) == len(expected)
        assert not len(ours) or snr_db(ours.numpy(), expected.numpy()) > 90
