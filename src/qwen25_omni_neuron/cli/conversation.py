"""The flags that spell out a conversation."""

import re
from functools import partial
from typing import Any

import click

from qwen25_omni_neuron.cli.flags import Decorator, audio_track_flag, combined, system_flag

MEDIA = ("image", "audio", "video")
_KINDS = tuple(kind for media in MEDIA for kind in (media, f"{media}_embeds"))


class _PathOrUrl(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        is_url = re.match(r"(https?|file|data):", value, re.IGNORECASE)
        return value if is_url else super().convert(value, param, ctx)


def media_flags(meaning: str, suffix: str = "") -> Decorator:
    """Makes --image, --audio and --video, each followed by `suffix`. {} in `meaning` stands for the kind."""
    flag = partial(click.option, multiple=True, type=_PathOrUrl(exists=True, dir_okay=False))
    return combined(*(flag(f"--{kind}{suffix}", help=meaning.format(kind)) for kind in MEDIA))


conversation_flags = combined(
    click.option("--prompt", help="The text to send. It comes after the media."),
    system_flag,
    media_flags("Attach this {} file or URL. Repeatable."),
    audio_track_flag,
    media_flags("Attach {} embeddings that `encode` saved. Repeatable.", "-embeds"),
    click.option(
        "--messages",
        type=click.File("rb"),
        metavar="FILE",
        help="Read the whole conversation from this JSON file, or with - from standard input.",
    ),
)


def take_items(options: dict[str, Any], kinds: tuple[str, ...]) -> list[dict[str, Any]]:
    """Removes the media of these kinds and --audio-track from `options`, and returns the items."""
    items = [{"type": kind, kind: source} for kind in kinds for source in options.pop(kind)]
    if track := options.pop("audio_track"):
        sounding = [item for item in items if item["type"] in ("audio", "video")]
        if not sounding:
            raise click.UsageError(
                "--audio-track goes with --audio or --video. In a file, give it in the item."
            )
        for item in sounding:
            item["audio_track"] = track
    return items


def take_messages(options: dict[str, Any]) -> Any:
    """Removes the values of `conversation_flags` from `options`, and returns the conversation."""
    prompt, system, file = (options.pop(name) for name in ("prompt", "system", "messages"))
    content = take_items(options, _KINDS)
    if prompt is not None:
        content.append({"type": "text", "text": prompt})
    if file is not None:
        if content or system is not None:
            raise click.UsageError(
                "--messages holds the whole conversation. Move the text and media into it."
            )
        from qwen25_omni_neuron.inputs.messages.json_file import read_messages

        return read_messages(file, getattr(file, "name", "<stdin>"))
    if not content:
        raise click.UsageError("Give --prompt, --image, --audio, --video or --messages.")
    opening = [] if system is None else [{"role": "system", "content": system}]
    return [*opening, {"role": "user", "content": content}]
