"""The fixed shapes that get compiled. Each costs minutes on Trainium, so the lists are short.

`--help` imports this module, so it must not import PyTorch.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from qwen25_omni_neuron.errors import InputError

MAX_SPEECH_TOKENS = 4096
CODES_A_SECOND = 50
CODES_PER_CALL = 4  # in a Talker call that draws its own codes. It divides the 12 codes of a DiT block.
MAX_ALTERNATIVES = 20  # the likeliest tokens that a request may ask for, beside each of its own
SHORT_CACHE = 2048  # a decoder also has graphs that read only this much of its cache

Pairs = tuple[tuple[int, int], ...]
ByKind = dict[str, Any]  # lists of sizes, under the names of the fields of `Buckets`


@dataclass(frozen=True)
class Buckets:
    """The sizes to compile, for each kind of bucket that `--buckets` can name."""

    thinker_prefill: Pairs  # (chunk length, cache length)
    thinker_decode: Pairs  # (batch, cache length)
    talker_prefill: Pairs
    talker_decode: Pairs
    vision: tuple[int, ...]  # patches, padded to whole windows
    audio: tuple[int, ...]  # chunks of 2 s
    dit: tuple[int, ...]  # blocks of 24 mel frames
    # These kinds are optional. Their graphs only save calls, so a build may have none.
    thinker_scores: Pairs = ()  # (chunk length, cache length), for the log probabilities of given tokens
    talker_steps: Pairs = ()  # (batch, cache length), for several codes a call
    dit_steps: Pairs = ()  # (blocks, evaluations a call)


_TYPES = {field.name: field.type for field in fields(Buckets)}
OPTIONAL_KINDS = tuple(field.name for field in fields(Buckets) if field.default == ())
NO_SIZES = "none"  # how `--buckets` empties an optional kind


def choose_buckets(defaults: ByKind, chosen: Any) -> Buckets:
    """Returns the defaults with each kind in `chosen` replaced, and every kind's sizes sorted."""
    if not isinstance(chosen, Mapping):
        raise _refusal(f"buckets must map kinds ({', '.join(_TYPES)}) to lists of sizes, not {chosen!r}.")
    return Buckets(**{kind: _parsed(kind, sizes) for kind, sizes in {**defaults, **chosen}.items()})


def format_sizes(sizes: Iterable[Any]) -> str:
    """Writes one kind's sizes as `--buckets` takes them, such as 1024,4096 or 1x2048,4x2048."""
    written = (str(size) if isinstance(size, int) else f"{size[0]}x{size[1]}" for size in sizes)
    return ",".join(written) or NO_SIZES


def _parsed(kind: str, sizes: Any) -> Any:
    if kind not in _TYPES:
        raise _refusal(f"There are no {kind!r} buckets. Choose from {', '.join(_TYPES)}.")
    paired = _TYPES[kind] == Pairs

    def valid(size: Any) -> bool:
        numbers = size if paired else [size, size]
        is_pair = isinstance(numbers, list | tuple) and len(numbers) == 2
        return is_pair and all(type(number) is int and number > 0 for number in numbers)

    if not (isinstance(sizes, list | tuple) and (sizes or kind in OPTIONAL_KINDS) and all(map(valid, sizes))):
        form = "pairs of positive whole numbers" if paired else "positive whole numbers"
        raise _refusal(f"The {kind} buckets must be a list of {form}, not {sizes!r}.")
    return tuple(sorted({tuple(size) if paired else size for size in sizes}))


def _refusal(message: str) -> InputError:
    return InputError(message, code="invalid_setting")
