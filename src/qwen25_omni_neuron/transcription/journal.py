"""Keeps each piece's reply in a file as it is made, so that an interrupted transcription can resume."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError

from qwen25_omni_neuron.engine.outputs import Reply
from qwen25_omni_neuron.errors import OmniError
from qwen25_omni_neuron.inputs.refusals import reason_of
from qwen25_omni_neuron.transcription.pieces import Piece
from qwen25_omni_neuron.transcription.task import Task


@dataclass(frozen=True)
class _Line:
    __pydantic_config__ = ConfigDict(arbitrary_types_allowed=True, ser_json_inf_nan="constants")

    start: float  # this and `end` are for a person who reads the file
    end: float
    reply: Reply
    key: str


_LINE = TypeAdapter(_Line)


class Journal:
    """A file of JSON lines, one for each piece. A reply is reused only for the same model, task and sound."""

    def __init__(self, path: Path, model: str, task: Task) -> None:
        self._path, self._context = path, f"{model} {task!r}".encode()
        self._replies: dict[str, Reply] = {}
        with suppress(FileNotFoundError), path.open("rb") as file:
            for text in file:
                with suppress(ValidationError):  # a kill can cut a line, whose piece is then run again
                    line = _LINE.validate_json(text)
                    self._replies[line.key] = line.reply

    def find(self, samples: np.ndarray) -> Reply | None:
        """The reply that an earlier run got for this sound."""
        return self._replies.get(self._key(samples))

    def add(self, piece: Piece, samples: np.ndarray, reply: Reply) -> None:
        """Keeps a piece's reply."""
        line = _LINE.dump_json(_Line(piece.start, piece.end, reply, self._key(samples)))
        try:
            with self._path.open("ab") as file:
                # The break comes first, to end a line that was cut.
                file.write(b"\n" * bool(file.tell()) + line)
        except OSError as error:
            message = f"Cannot write {self._path} ({reason_of(error)}). Make room, and run this again."
            raise OmniError(message, code="cannot_write") from error

    def _key(self, samples: np.ndarray) -> str:
        return hashlib.sha256(self._context + samples.tobytes()).hexdigest()
