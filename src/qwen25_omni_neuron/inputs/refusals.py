"""Builds the errors for unusable messages and media, so that all are worded alike."""

from typing import Protocol

from qwen25_omni_neuron.errors import InputError


class Named(Protocol):
    """An item that an error can name."""

    @property
    def name(self) -> str: ...

    @property
    def modality(self) -> str: ...


def malformed(message: str) -> InputError:
    """The error for a message that is not in an accepted form."""
    return InputError(message, code="invalid_message")


def unusable(item: Named, cause: str, cure: str, code: str = "invalid_media") -> InputError:
    """The error for an item, as 'The ITEM CAUSE. CURE.'"""
    return InputError(f"The {item.name} {cause}. {cure}.", code=code)


def undecodable(item: Named, reason: str) -> InputError:
    """The error for a file that is damaged or of another kind."""
    cure = f"Check that it is a complete {item.modality} file"
    return unusable(item, f"cannot be decoded ({reason})", cure)


def bad_option(item: Named, cause: str, cure: str) -> InputError:
    """The error for an item's option that cannot be used."""
    return unusable(item, cause, cure, "invalid_message")


def past_limit(item: Named, cause: str, cure: str) -> InputError:
    """The error for an item that is too large or too long."""
    return unusable(item, cause, cure, "limit_exceeded")


def check_bytes(item: Named, count: int, limit: int) -> None:
    """Refuses an item of `count` bytes if that is more than `limit`."""
    if count > limit:
        raise past_limit(item, f"is larger than the limit of {limit:,} bytes", "Compress or shorten it")


def reason_of(error: Exception) -> str:
    """A library's or the system's error in a few words, without its number or path."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
