"""Opens an item's file, and words the errors that every kind of media shares."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import av
from av.container import InputContainer

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.messages import Item

_ACCEPTED = {
    "image": "a path or a PIL image",
    "audio": "a path or a NumPy array of 16 kHz samples",
    "video": "a path or a list of frames",
}


def open_file(item: Item) -> BinaryIO:
    if not isinstance(item.source, str | os.PathLike):
        raise InputError(
            f"The {item.name} is of type {type(item.source).__name__}. Give {_ACCEPTED[item.modality]}.",
            code="invalid_message",
        )
    try:
        return Path(item.source).expanduser().open("rb")
    except FileNotFoundError as error:
        raise InputError(
            f"The {item.name} does not exist. Give the path of a local file.", code="media_not_found"
        ) from error
    except (OSError, ValueError, RuntimeError) as error:
        raise unusable(item, f"cannot be opened ({_reason(error)})", "Give a readable file") from error


@contextmanager
def open_container(item: Item) -> Iterator[InputContainer]:
    # FFmpeg gets an open file and no protocol, so that neither a name nor a playlist leads elsewhere.
    options = {"protocol_whitelist": "none"}
    with open_file(item) as file:
        try:
            with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
                yield container
        except InputError:
            raise
        except (av.FFmpegError, OSError, ValueError) as error:
            raise undecodable(item, _reason(error)) from error


def undecodable(item: Item, reason: str) -> InputError:
    cure = f"Check that it is a complete {item.modality} file"
    return unusable(item, f"cannot be decoded ({reason})", cure)


def unusable(item: Item, cause: str, cure: str) -> InputError:
    return InputError(f"The {item.name} {cause}. {cure}.", code="invalid_media")


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
