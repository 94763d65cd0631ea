"""The errors that callers see. The class says what to do next; `.code` says what happened."""

from collections.abc import Mapping


class OmniError(Exception):
    """Base of every error that this package raises on purpose."""

    code = "error"
    exit_code = 1

    def __init__(self, message: str, *, code: str | None = None, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option  # the option that the message tells the caller to change
        if code is not None:
            self.code = code

    def respell(self, spellings: Mapping[str, str]) -> None:
        """Names the option as the caller wrote it, such as max_tokens or --max-new-tokens."""
        if self.option is not None and self.option in spellings:
            self.args = (str(self).replace(self.option, spellings[self.option], 1),)
            self.option = spellings[self.option]


class InputError(OmniError, ValueError):
    """This input cannot be used: skip it or fix it."""

    code = "invalid_input"
    exit_code = 2


class CompiledModelError(OmniError):
    """The compiled folder is missing something, stale or damaged: compile again."""

    code = "compiled_model_error"
    exit_code = 3


class EngineError(OmniError):
    """The engine or its device failed: restart."""

    code = "engine_error"
    exit_code = 1
