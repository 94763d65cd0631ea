"""Finds how many voices one chip carries, and what stops it from carrying more."""

import random
from dataclasses import dataclass, replace

from qwen25_omni_neuron.diagnostics.lower.projection.recording import SPEECH_SECONDS, ReplyTrace
from qwen25_omni_neuron.diagnostics.lower.projection.simulation import Machine, SimulatedPlayback, Simulation

CROWD = 36  # replies that arrive within the length of one, which is more than any chip carries
ROUNDS, EXTRA_WAIT_SECONDS = 3, 2.0  # for `prompt_voices`
WORTHWHILE_GAIN = 1.1


@dataclass(frozen=True)
class FullLoad:
    """What a chip achieves while new voices are always waiting."""

    voices: float  # seconds of speech made each second
    silence: float  # the largest sum of gaps in any voice, for an unbuffered player


def arrivals(voices: int, rounds: int, seed: int = 0) -> list[float]:
    """Random times at which replies begin, so that this many would play at once on average."""
    draw = random.Random(seed).random
    return sorted((turn + draw()) * SPEECH_SECONDS for _ in range(voices) for turn in range(rounds))


def full_load(machine: Machine, recording: ReplyTrace) -> FullLoad:
    """Overloads a machine, and lets the engine decide when each voice starts."""
    simulation, _ = _warmed_up(machine, recording)
    playbacks = simulation.play([(time, recording) for time in arrivals(CROWD, rounds=1)])
    seconds = simulation.now - playbacks[0].arrived
    return FullLoad(CROWD * SPEECH_SECONDS / seconds, max(each.silence for each in playbacks))


def bottleneck(machine: Machine, recording: ReplyTrace, load: FullLoad) -> str:
    """Returns "host" if a free vocoder would raise the load, "slots" if more slots would, or "chip"."""
    free_vocoder = replace(machine, vocoder_core_seconds=0)
    more_slots = replace(machine, settings=replace(machine.settings, max_num_seqs=CROWD))
    for name, better in (("host", free_vocoder), ("slots", more_slots)):
        if full_load(better, recording).voices > WORTHWHILE_GAIN * load.voices:
            return name
    return "chip"


def prompt_voices(machine: Machine, recording: ReplyTrace, most: int) -> int:
    """Bisects for the most voices that each start within `EXTRA_WAIT_SECONDS` of a lone voice's time."""
    carried, refused = 0, most + 1
    while refused - carried > 1:
        voices = (carried + refused) // 2
        carried, refused = (voices, refused) if _are_prompt(machine, recording, voices) else (carried, voices)
    return carried


def _are_prompt(machine: Machine, recording: ReplyTrace, voices: int) -> bool:
    simulation, alone = _warmed_up(machine, recording)
    playbacks = simulation.play([(time, recording) for time in arrivals(voices, ROUNDS)])
    return max(each.first_audio for each in playbacks) <= alone.first_audio + EXTRA_WAIT_SECONDS


def _warmed_up(machine: Machine, recording: ReplyTrace) -> tuple[Simulation, SimulatedPlayback]:
    """An engine that has learnt its speed from one reply, and that reply."""
    simulation = Simulation(machine)
    return simulation, simulation.play([(0, recording)])[0]
