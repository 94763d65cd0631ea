"""The fixed shapes that get compiled. Each costs minutes on Trainium, so the lists are short."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.errors import InputError

MAX_SPEECH_TOKENS = 4096
TALKER_EXTRA_ROWS = MAX_SPEECH_TOKENS + 2  # the voice and the first reply token come before the codes
SHORT_CACHE = 2048
# By back end. A graph of 16,384 patches is estimated to be near the Neuron compiler's limit on instructions.
VISION_BUCKETS = {"cpu": (1024, 4096, 8192, 16384), "neuron": (1024, 4096, 8192)}

Pairs = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Buckets:
    thinker_prefill: Pairs  # (chunk length, cache length)
    thinker_decode: Pairs  # (batch, cache length)
    talker_prefill: Pairs
    talker_decode: Pairs
    vision: tuple[int, ...]  # patches, padded to whole windows
    audio: tuple[int, ...]  # chunks of 2 s
    dit: tuple[int, ...]  # blocks of 24 mel frames


BUCKET_KINDS = tuple(field.name for field in fields(Buckets))


def choose_buckets(
    chosen: Mapping[str, Any], config: ModelConfig, max_model_len: int, max_num_seqs: int, vision_backend: str
) -> Buckets:
    """The defaults, with each kind in `chosen` replaced."""
    capacities = {"thinker": max_model_len, "talker": max_model_len + TALKER_EXTRA_ROWS}
    buckets = Buckets(
        thinker_prefill=_default_prefill(capacities["thinker"]),
        thinker_decode=_default_decode(capacities["thinker"], max_num_seqs),
        talker_prefill=_default_prefill(capacities["talker"]),
        talker_decode=_default_decode(capacities["talker"], max_num_seqs),
        vision=VISION_BUCKETS[vision_backend],
        audio=(4, 16),
        dit=(2, 4, 8, 16, 32),
    )
    if not isinstance(chosen, Mapping):
        raise _refusal(
            f"buckets must map kinds ({', '.join(BUCKET_KINDS)}) to lists of sizes, not {chosen!r}."
        )
    buckets = replace(buckets, **{kind: _parsed(kind, sizes) for kind, sizes in chosen.items()})

    for decoder, capacity in capacities.items():
        _check_decoder(buckets, decoder, capacity, max_num_seqs)
    window = config.vision.window_side**2
    if any(patches % window for patches in buckets.vision):
        raise _refusal(
            f"Each vision bucket must be a multiple of {window} patches, not {list(buckets.vision)}."
        )
    look_ahead = len(config.speech.dit.look_ahead_layers) if config.speech else 0
    if buckets.dit[0] <= look_ahead:
        raise _refusal(f"Each dit bucket needs at least {look_ahead + 1} blocks, to hold the look-ahead.")
    return buckets


def format_sizes(sizes: Iterable[Any]) -> str:
    """One kind's sizes as `--buckets` takes them, such as 1024,4096 or 1x2048,4x2048."""
    return ",".join(str(size) if isinstance(size, int) else f"{size[0]}x{size[1]}" for size in sizes)


def _default_prefill(capacity: int) -> Pairs:
    short = min(SHORT_CACHE, capacity)
    shapes = ((128, short), (512, short), (512, capacity))
    return tuple(sorted({(min(chunk, length), length) for chunk, length in shapes}))


def _default_decode(capacity: int, batch: int) -> Pairs:
    return tuple(
        sorted({(rows, length) for rows in (1, batch) for length in (min(SHORT_CACHE, capacity), capacity)})
    )


def _parsed(kind: str, sizes: Any) -> Any:
    if kind not in BUCKET_KINDS:
        raise _refusal(f"There are no {kind!r} buckets. Choose from {', '.join(BUCKET_KINDS)}.")
    paired = "_" in kind

    def valid(size: Any) -> bool:
        numbers = size if paired else [size, size]
        is_pair = isinstance(numbers, list | tuple) and len(numbers) == 2
        return is_pair and all(type(number) is int and number > 0 for number in numbers)

    if not (isinstance(sizes, list | tuple) and sizes and all(map(valid, sizes))):
        form = "pairs of positive whole numbers" if paired else "positive whole numbers"
        raise _refusal(f"The {kind} buckets must be a list of {form}, not {sizes!r}.")
    return tuple(sorted({tuple(size) if paired else size for size in sizes}))


def _check_decoder(buckets: Buckets, decoder: str, capacity: int, max_num_seqs: int) -> None:
    prefill, decode = getattr(buckets, f"{decoder}_prefill"), getattr(buckets, f"{decoder}_decode")
    if max(length for _, length in prefill) != capacity or min(prefill)[0] < 2:
        raise _refusal(
            f"The {decoder}_prefill buckets need chunks of at least 2 tokens, and a longest cache length of "
            f"exactly {capacity}, which follows from max_model_len."
        )
    widest, its_length = max(decode)
    if its_length != capacity or widest > max_num_seqs or any(length > capacity for _, length in decode):
        raise _refusal(
            f"The {decoder}_decode buckets may not exceed {max_num_seqs}x{capacity}, which follows from "
            f"max_num_seqs and max_model_len, and the largest batch must have cache length {capacity}."
        )


def _refusal(message: str) -> InputError:
    return InputError(message, code="invalid_setting")
