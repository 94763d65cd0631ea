"""From speech codes to sound: the DiT makes a mel spectrogram, and the vocoder a waveform."""

import itertools
import math
import time
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.voices import Voice
from qwen25_omni_neuron.components.calls import Call, Steps
from qwen25_omni_neuron.components.dit.solver import SOLVERS
from qwen25_omni_neuron.components.dit.stream import MelStream
from qwen25_omni_neuron.components.vocoder.runner import SAMPLE_RATE
from qwen25_omni_neuron.engine.channels import Channel, Until
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.outputs import AudioChunk
from qwen25_omni_neuron.engine.request import Request

MAX_UNREAD_SECONDS = 10  # past this the DiT waits for the reader. It holds no slot, so nobody else does.
FRAMES_IN_A_CALL = 256  # a long speech shares the vocoder in pieces of this size
# The vocoder lags 34 frames behind its input. Up to this frame a listener cannot wait for that, so the
# gap is filled from provisional frames, at the price of some work done twice.
PREVIEWED_FRAMES = 72


@dataclass(frozen=True)
class MelPiece:
    """The next frames of the mel spectrogram."""

    finished: Tensor
    provisional: Tensor | None = None  # a guess at the frames that follow, unless the speech ends here


def make_mel(
    request: Request,
    model: Model,
    voice: Voice,
    options: Options,
    noise: torch.Generator,
    codes: Channel[int],
    mel: Channel[MelPiece],
) -> Steps[None]:
    """Writes the exact mel after the last code, or for a listener, a tile at a time as the codes arrive.

    The tiles follow from the number of codes alone, never from when they arrive.
    """
    dit, solver = model.runner("dit"), SOLVERS[options.speech_quality]
    if request.listener is None:
        yield from codes.wait_for(math.inf)
        last = yield from dit.mel(codes.items, voice, noise, solver)
    else:
        stream, frame = MelStream(dit, voice, noise, solver), model.runner("vocoder").samples_per_frame
        while (yield from codes.wait_for(stream.codes_wanted)):
            yield from _wait_for_reader(request, stream.finished_frames * frame)
            mel.items.append(MelPiece(*(yield from stream.advance(codes.items))))
        yield from _wait_for_reader(request, stream.finished_frames * frame)
        last = yield from stream.finish(codes.items)
    mel.items.append(MelPiece(last))
    mel.closed = True


def _wait_for_reader(request: Request, samples_made: int) -> Steps[None]:
    request.waits_for_reader = True
    yield Until(lambda: samples_made - request.samples_read < MAX_UNREAD_SECONDS * SAMPLE_RATE)
    request.waits_for_reader = False


def make_waveform(request: Request, model: Model, mel: Channel[MelPiece]) -> Steps[None]:
    """Sends the speech, as `AudioChunk`s."""
    vocoder = model.runner("vocoder")
    stream = vocoder.stream()
    frames = final = sent = 0  # frames pushed; samples that the vocoder has settled; samples passed on

    def send(samples: Tensor) -> None:
        """Takes samples that begin at `final`, and sends those that no preview has covered."""
        nonlocal sent
        if len(samples := samples[sent - final :]):
            sent += len(samples)
            request.mark("first_audio")
            request.audio.append(samples)
            if request.listener:
                request.listener.receive(len(samples) / SAMPLE_RATE, time.perf_counter())
            request.sink(AudioChunk(samples.numpy().copy(), SAMPLE_RATE))

    for index in itertools.count():
        if (piece := (yield from mel.get(index))) is None:
            break
        for part in piece.finished.split(FRAMES_IN_A_CALL):
            samples = yield Call(vocoder, partial(stream.push, part))
            send(samples)
            frames, final = frames + len(part), final + len(samples)
        if piece.provisional is not None and frames <= PREVIEWED_FRAMES:
            guess = yield Call(vocoder, partial(stream.preview, piece.provisional))
            send(guess[: frames * vocoder.samples_per_frame - final])
    send((yield Call(vocoder, stream.finish)))
