"""From speech codes to sound: the DiT makes a mel spectrogram, and the vocoder a waveform."""

import itertools
import math
from collections.abc import Iterator
from contextlib import closing

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.voices import Voice
from qwen25_omni_neuron.components.calls import Until, Work
from qwen25_omni_neuron.components.dit.runner import DitRunner
from qwen25_omni_neuron.components.dit.schedule import chunks
from qwen25_omni_neuron.components.dit.solver import SOLVERS
from qwen25_omni_neuron.components.dit.stream import MelPiece, MelStream, cross_fade
from qwen25_omni_neuron.components.vocoder.runner import SAMPLE_RATE, VocoderRunner
from qwen25_omni_neuron.engine.channels import Channel
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.pacing.listener import ChunkWork, Listener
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
    codes: Channel[int],
    mel: Channel[MelPiece],
) -> Work[None]:
    """Writes the exact mel after the last code, or for a listener, a chunk at a time as the codes arrive.

    The chunks follow from the numbers of codes and of the first passage's tokens alone, never from when
    they arrive. The codes of all passages are one speech here, so their sound has no joins.
    """
    dit, quality, progress = model.runner("dit"), options.speech_quality, request.progress
    if request.listener is None:
        yield from codes.wait_for(math.inf)
        mel.items.append(MelPiece((yield from dit.mel(codes.items, voice, noise, SOLVERS[quality]))))
    else:
        frame = model.runner("vocoder").samples_per_frame
        with closing(MelStream(dit, voice, noise, quality, lambda: progress.opening_tokens)) as stream:
            has_more = True
            while has_more:
                has_more = yield from codes.wait_for(stream.codes_wanted)
                yield from _wait_for_reader(request, request.listener, stream, stream.finished_frames * frame)
                mel.items.append((yield from (stream.advance if has_more else stream.finish)(codes.items)))
                progress.solved += 1
    mel.closed = True


def _wait_for_reader(request: Request, listener: Listener, stream: MelStream, samples: int) -> Work[None]:
    def unread() -> float:
        held_back = (listener.made - listener.sent) * listener.speed if listener.is_held else 0
        return (samples - request.samples_read) / SAMPLE_RATE - held_back

    request.waits_for_reader = True
    stream.pause()
    yield Until(lambda: unread() < MAX_UNREAD_SECONDS)
    request.waits_for_reader = False


def plan_chunks(
    dit: DitRunner, vocoder: VocoderRunner, quality: str, text_tokens: int
) -> Iterator[ChunkWork]:
    """Yields what the two stages will do for a listener, if the first passage has this many tokens."""
    block, codes, frame = dit.config.block_size, dit.codes_in_a_block, vocoder.samples_per_frame / SAMPLE_RATE
    settled = sent = 0
    for each in chunks(quality, dit.sizes, dit.look_ahead, block, lambda n: text_tokens >= n * codes):
        end, blocks = each.end * block, each.end - each.start
        before, settled = settled, max(0, end - each.unfinished(dit.look_ahead * block) - vocoder.reach)
        awaited = 0 if each.lag is None else end - each.lag
        start, sent = sent, max(sent, settled, awaited)
        yield ChunkWork(
            codes=each.end * codes,
            blocks=min((size for size in dit.sizes if size >= blocks), default=blocks),
            evaluations=sum(len(step.times) for step in each.solver),
            frames=(end if awaited > settled else settled) - before,
            start=start * frame,
            end=sent * frame,
        )


def make_waveform(request: Request, model: Model, options: Options, mel: Channel[MelPiece]) -> Work[None]:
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
            request.progress.frames += len(samples) // vocoder.samples_per_frame
    samples = yield from vocoder.finish(stream)
    request.progress.frames += len(samples) // vocoder.samples_per_frame
    send(samples, final + len(samples))
