"""From speech codes to sound: the DiT makes a mel spectrogram, and the vocoder a waveform."""

import itertools
import math
from contextlib import closing

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.voices import Voice
from qwen25_omni_neuron.components.calls import Steps, Until
from qwen25_omni_neuron.components.dit.solver import SOLVERS
from qwen25_omni_neuron.components.dit.stream import MelPiece, MelStream, cross_fade
from qwen25_omni_neuron.components.vocoder.runner import SAMPLE_RATE
from qwen25_omni_neuron.engine.channels import Channel
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.request import Request

MAX_UNREAD_SECONDS = 10  # past this the DiT waits for the reader. It holds no slot, so nobody else does.
FRAMES_IN_A_CALL = 256  # a long speech shares the vocoder in pieces of this size
LIVE_FADE_SAMPLES = 480  # `live` previews from so few frames that the sound after one must be faded in


def make_mel(
    request: Request,
    model: Model,
    voice: Voice,
    options: Options,
    noise: torch.Generator,
    states: Channel[Tensor],
    codes: Channel[int],
    mel: Channel[MelPiece],
    frames_before: int = 0,
) -> Steps[None]:
    """Writes the exact mel after the last code, or for a listener, a stretch at a time as the codes arrive.

    The stretches follow from the numbers of codes and of `states` alone, never from when they arrive.
    `frames_before` are those of the request's earlier passages.
    """
    dit, quality = model.runner("dit"), options.speech_quality
    if request.listener is None:
        yield from codes.wait_for(math.inf)
        mel.items.append(MelPiece((yield from dit.mel(codes.items, voice, noise, SOLVERS[quality]))))
    else:
        frame = model.runner("vocoder").samples_per_frame
        with closing(MelStream(dit, voice, noise, quality, lambda: len(states.items))) as stream:
            while (yield from codes.wait_for(stream.codes_wanted)):
                yield from _wait_for_reader(request, stream, (frames_before + stream.finished_frames) * frame)
                mel.items.append((yield from stream.advance(codes.items)))
            yield from _wait_for_reader(request, stream, (frames_before + stream.finished_frames) * frame)
            mel.items.append((yield from stream.finish(codes.items)))
    mel.closed = True


def _wait_for_reader(request: Request, stream: MelStream, samples_made: int) -> Steps[None]:
    request.waits_for_reader = True
    stream.pause()
    yield Until(lambda: samples_made - request.samples_read < MAX_UNREAD_SECONDS * SAMPLE_RATE)
    request.waits_for_reader = False


def make_waveform(request: Request, model: Model, options: Options, mel: Channel[MelPiece]) -> Steps[None]:
    """Appends the speech to the request's `audio`, a chunk at a time."""
    vocoder = model.runner("vocoder")
    stream, fade = vocoder.stream(), LIVE_FADE_SAMPLES if options.speech_quality == "live" else 0
    frames = final = sent = 0  # frames pushed; samples that the vocoder has settled; samples passed on
    guessed = torch.empty(0)  # what the last preview had after `sent`

    def send(samples: Tensor, end: int) -> None:
        """Takes samples that begin at `final`, and sends those up to `end` that have not gone yet."""
        nonlocal sent, guessed
        if end > sent:
            chunk, guessed = cross_fade(guessed, samples[sent - final :]).tensor_split([end - sent])
            sent, guessed = end, guessed[:fade]
            request.audio.append(chunk)

    for index in itertools.count():
        if (piece := (yield from mel.get(index))) is None:
            break
        for part in (parts := piece.finished.split(FRAMES_IN_A_CALL)):
            frames += len(part)
            previews = part is parts[-1] and piece.awaited > max(0, frames - vocoder.reach)
            provisional = piece.provisional if previews else None
            samples, settled = yield from vocoder.advance(stream, part, provisional)
            send(samples, piece.awaited * vocoder.samples_per_frame if previews else final + settled)
            final += settled
    samples = yield from vocoder.finish(stream)
    send(samples, final + len(samples))
