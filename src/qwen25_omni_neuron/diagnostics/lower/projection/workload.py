"""The graph calls that one spoken reply makes."""

from collections.abc import Mapping
from dataclasses import dataclass

from qwen25_omni_neuron.checkpoint.config import DitConfig
from qwen25_omni_neuron.components.buckets import Buckets, Pairs
from qwen25_omni_neuron.components.decoder.buckets import DecoderBucket
from qwen25_omni_neuron.components.dit.buckets import DitBucket, smallest
from qwen25_omni_neuron.components.dit.schedule import stretches
from qwen25_omni_neuron.components.dit.solver import STEPS
from qwen25_omni_neuron.components.dit.tiling import Tile, whole_tiles

PROMPT_TOKENS = 100
REPLY_TOKENS = 30
SPEECH_SECONDS = 9
FRAMES_A_SECOND = 100
FRAMES = SPEECH_SECONDS * FRAMES_A_SECOND
EVALUATIONS = {"high": 4 * STEPS, "fast": STEPS}  # by `speech_quality`

GraphName = tuple[str, str]  # component, bucket


@dataclass(frozen=True)
class Piece:
    """Tiles that are solved together, and go to the vocoder as one."""

    tiles: list[Tile]
    codes_wanted: int | None  # None: the end of the speech
    frames: int  # finished so far
    provisional_frames: int


@dataclass(frozen=True)
class PlannedCall:
    """One graph call of a stage, with its projected time."""

    seconds: float
    needs: int = 0  # calls that the stage before must have made
    completes: Piece | None = None


def pieces(dit: DitConfig, sizes: tuple[int, ...], streamed: bool) -> list[Piece]:
    """Splits the speech into the pieces that the engine would solve, in order."""
    look_ahead, block, start, result = len(dit.look_ahead_layers), dit.block_size, 0, []
    for each in stretches("high", sizes, look_ahead, block, bool) if streamed else ():
        tile = Tile(start, each.end - start, each.end - start - look_ahead)
        end = (start + tile.size) * block
        if end > FRAMES:
            break
        start += tile.finished
        result.append(Piece([tile], end // dit.repeats, start * block, end - start * block))
    rest = whole_tiles(-(-FRAMES // block) - start, sizes, look_ahead, start)
    return [*result, Piece(rest, None, FRAMES, 0)]


def stage_calls(
    seconds: Mapping[GraphName, float], buckets: Buckets, dit: DitConfig, quality: str, streamed: bool
) -> dict[str, list[PlannedCall]]:
    """Lists each stage's calls, timed from `seconds`. The stages are in the pipeline's order."""
    codes = FRAMES // dit.repeats
    prefill, step = _decoder(
        seconds, "thinker", buckets.thinker_prefill, buckets.thinker_decode, REPLY_TOKENS
    )
    thinker = [PlannedCall(prefill), *[PlannedCall(step)] * REPLY_TOKENS]

    # While the text lasts, each code needs the state of one more token. The prefill yields no such state.
    prefill, step = _decoder(seconds, "talker", buckets.talker_prefill, buckets.talker_decode, codes)
    talker = [
        PlannedCall(step if index else prefill, min(index + 2, len(thinker))) for index in range(codes + 1)
    ]

    mel = []
    for piece in pieces(dit, buckets.dit, streamed):
        tiles, needs = piece.tiles * EVALUATIONS[quality], piece.codes_wanted or len(talker)
        for count, tile in enumerate(tiles, 1):
            completes = piece if count == len(tiles) else None
            bucket = smallest([DitBucket(size) for size in buckets.dit], [tile.size], 1)
            assert bucket is not None
            mel.append(PlannedCall(seconds["dit", bucket.name], needs, completes))
    return {"thinker": thinker, "talker": talker, "dit": mel}


def _decoder(
    seconds: Mapping[GraphName, float], component: str, prefill: Pairs, decode: Pairs, steps: int
) -> tuple[float, float]:
    """The prompt and one step, each in the cheapest bucket that holds it."""
    prompt = min(
        -(-PROMPT_TOKENS // tokens) * seconds[component, DecoderBucket(1, tokens, length).name]
        for tokens, length in prefill
        if length >= PROMPT_TOKENS
    )
    step = min(
        seconds[component, DecoderBucket(batch, 1, length).name]
        for batch, length in decode
        if length >= PROMPT_TOKENS + steps
    )
    return prompt, step
