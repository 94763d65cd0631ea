"""Words the errors that every kind of media shares."""

from typing import Protocol

from qwen25_omni_neuron.errors import InputError


class Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def modality(self) -> str: ...


def malformed(message: str) -> InputError:
    return InputError(message, code="invalid_message")


def unusable(item: Named, cause: str, cure: str, code: str = "invalid_media") -> InputError:
    return InputError(f"The {item.name} {cause}. {cure}.", code=code)


def undecodable(item: Named, reason: str) -> InputError:
    cure = f"Check that it is a complete {item.modality} file"
    return unusable(item, f"cannot be decoded ({reason})", cure)


def bad_option(item: Named, cause: str, cure: str) -> InputError:
    return unusable(item, cause, cure, "invalid_message")


def past_limit(item: Named, cause: str, cure: str) -> InputError:
    return unusable(item, cause, cure, "limit_exceeded")


def check_bytes(item: Named, count: int, limit: int) -> None:
    if count > limit:
        raise past_limit(item, f"is larger than the limit of {limit:,} bytes", "Compress or shorten it")


def reason_of(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
