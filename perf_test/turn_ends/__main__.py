"""Compares `semantic_vad` with `server_vad` on synthetic speech: the wrong cuts, and the wait.

pip install piper-tts
python perf_test/turn_ends [--turn-model FOLDER]
python perf_test/turn_ends --url ws://127.0.0.1:8000/v1/realtime   # the waits among many sessions

Without --url, times are counted in the sound itself, so they do not depend on the CPU. The silence that
`semantic_vad` waits for each chance was tuned on the voice ljspeech. With --url, each session says a
sentence every 10 s in real time, and the times include the server's load.
"""

import argparse
import asyncio

import numpy as np
from crowd import time_turn_ends
from speech import FORMAT, VOICES, Utterance, sentences_of

from qwen25_omni_neuron.diagnostics.table import table
from qwen25_omni_neuron.serving.config import TURN_MODEL
from qwen25_omni_neuron.serving.realtime.audio_settings import TurnDetection
from qwen25_omni_neuron.serving.realtime.listening import InputBuffer, TurnEvent
from qwen25_omni_neuron.serving.smart_turn import SmartTurn

DETECTIONS = {
    "server_vad": TurnDetection(),
    **{
        f"semantic_vad, {each}": TurnDetection(type="semantic_vad", eagerness=each)
        for each in ("high", "medium", "low")
    },
}
FEW_SESSIONS = 4
PAUSES_MS = (400, 700, 1000, 2000)
# The share of pauses within real English turns that outlast these times, from livekit/eot-bench.
REAL_PAUSES = {300: 0.556, 600: 0.217, 1600: 0.05}


async def wait_ms(sound: bytes, speech_ms: int, detection: TurnDetection, model: SmartTurn) -> int:
    """From the end of the speech to the first end of a turn, which is negative if that came within it."""
    buffer = InputBuffer(FORMAT, 60_000, model)
    for start in range(0, len(sound), piece := 32 * FORMAT.bytes_a_ms):
        async for change in buffer.detect(sound[start : start + piece], detection):
            if change is TurnEvent.ENDED:
                return buffer.end_ms - speech_ms
    raise RuntimeError("A turn never ended.")


def share_of_real_pauses(waits: np.ndarray) -> float:
    """The share of real pauses that these waits would cut. It joins the known shares by a power law."""
    times, shares = np.log(list(REAL_PAUSES)), np.log(list(REAL_PAUSES.values()))
    at = np.log(np.maximum(waits, 1))
    after = np.clip(np.searchsorted(times, at), 1, len(times) - 1)
    slope = np.diff(shares)[after - 1] / np.diff(times)[after - 1]
    return float(np.minimum(1, np.exp(shares[after] + slope * (at - times[after]))).mean())


def row(name: str, whole: np.ndarray, broken: np.ndarray) -> list[str]:
    """A detector's line of the table, from its waits after whole and after broken-off sentences."""
    shares = [*((broken < pause).mean() for pause in PAUSES_MS), share_of_real_pauses(broken)]
    waits = [f"{each:.0f}" for each in np.percentile(whole, (50, 90))]
    return [name, *(f"{each:.0%}" for each in shares), *waits, f"{(whole <= 300).mean():.0%}"]


async def compare_detectors(model: SmartTurn) -> None:
    """Prints the wrong cuts and the waits, in the sound's own time."""
    speech = {voice: sentences_of(voice) for voice in VOICES}
    heading = [
        "",
        *(f"cut in {each} ms" for each in PAUSES_MS),
        "real pauses",
        "median wait",
        "90%",
        "by 300 ms",
    ]
    rows, by_voice = [heading], [heading]
    for name, detection in DETECTIONS.items():
        waits = np.array(
            [
                [[await wait_ms(*each, detection, model) for each in kind] for kind in kinds]
                for kinds in speech.values()
            ]
        )
        rows.append(row(name, waits[:, 0].ravel(), waits[:, 1].ravel()))
        if detection.eagerness in (None, "medium"):
            by_voice += [row(f"{name}, {voice}", *each) for voice, each in zip(VOICES, waits, strict=True)]
    print(f"Synthetic speech: {waits[:, 0].size} whole and {waits[:, 1].size} broken-off sentences.\n")
    print(table(rows, str.rjust), table(by_voice, str.rjust), sep="\n\n")


async def compare_crowds(url: str, sessions: int, whole: list[Utterance]) -> None:
    """Prints the waits on a server, on the real clock."""
    print("From the end of speech to speech_stopped, in ms, at 25%, 50% and 75%:")
    for kind in ("server_vad", "semantic_vad"):
        for count in (FEW_SESSIONS, sessions):
            waits = await time_turn_ends(url, kind, count, whole)
            print(f"{kind}, {count} sessions:", *np.percentile(waits, (25, 50, 75)).round(), flush=True)


def main() -> None:
    """Makes the speech, and runs one of the two comparisons."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--turn-model", default=TURN_MODEL)
    parser.add_argument("--url")
    parser.add_argument("--sessions", type=int, default=64)
    arguments = parser.parse_args()
    if arguments.url:
        asyncio.run(compare_crowds(arguments.url, arguments.sessions, sentences_of(VOICES[0])[0]))
    else:
        asyncio.run(compare_detectors(SmartTurn(arguments.turn_model)))


main()
