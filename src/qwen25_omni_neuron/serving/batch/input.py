"""Reads OpenAI Batch lines, one at a time."""

import codecs
import json
import shutil
import sqlite3
import tempfile
import zlib
from collections.abc import Container, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO


class IdSet:
    """A set of custom ids, each with a number. It is on disk, so that memory does not grow with the batch."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID")

    def add(self, custom_id: str, number: int = 0) -> bool:
        """Adds an id, and returns whether it is new."""
        row = [ascii(custom_id), number]
        return self._database.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", row).rowcount > 0

    def get(self, custom_id: object) -> int | None:
        """The number that an id was added with, or None if it is not in the set."""
        row = self._database.execute("SELECT number FROM ids WHERE id = ?", [ascii(custom_id)]).fetchone()
        return row[0] if row else None

    def __contains__(self, custom_id: object) -> bool:
        return self.get(custom_id) is not None

    def close(self) -> None:
        """Deletes the set."""
        self._database.close()


@dataclass(frozen=True)
class Line:
    """One line of the input: a request, or why it is not one."""

    number: int
    custom_id: str | None = None  # None where there is a `problem`
    request: Any = None
    offset: int = 0  # of the request in the file
    problem: tuple[str, str] | None = None  # a code and a message


@contextmanager
def open_input(path: Path) -> Iterator[BinaryIO]:
    """Opens the input so that it can be read more than once. A pipe is copied."""
    with path.open("rb") as file:
        if file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            yield copy


def lines_to_run(file: BinaryIO, shard: tuple[int, int], succeeded: Container[str]) -> Iterator[Line]:
    """Yields the shard's lines that have not succeeded. Shards go by custom_id, so edits move no line."""
    file.seek(0)
    with closing(IdSet()) as seen:
        for number, raw in enumerate(file, 1):
            if not (text := _text(raw)):
                continue
            line = _parse(number, file.tell() - len(raw), text)
            if zlib.crc32(ascii(line.custom_id or number).encode()) % shard[1] != shard[0] - 1:
                continue
            if line.custom_id is not None and not seen.add(line.custom_id):
                message = (
                    f"An earlier line has the custom_id {line.custom_id!r:.200}. Give each line its own."
                )
                yield Line(number, problem=("duplicate_custom_id", message))
            elif line.custom_id is None or line.custom_id not in succeeded:
                yield line


class Requests:
    """Finds the requests of a shard by their custom_id."""

    def __init__(self, file: BinaryIO, shard: tuple[int, int]) -> None:
        self._file, self._offsets = file, IdSet()
        for line in lines_to_run(file, shard, ()):
            if line.custom_id is not None:
                self._offsets.add(line.custom_id, line.offset)

    def find(self, custom_id: str) -> Any:
        """The request with this id, or None. It moves the file's position."""
        if (offset := self._offsets.get(custom_id)) is None:
            return None
        self._file.seek(offset)
        return json.loads(_text(self._file.readline()))

    def close(self) -> None:
        """Deletes the index."""
        self._offsets.close()


def _text(raw: bytes) -> bytes:
    return raw.removeprefix(codecs.BOM_UTF8).strip()


def _parse(number: int, offset: int, text: bytes) -> Line:
    try:
        request = json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        return Line(number, problem=("invalid_json", f"The line is not JSON in UTF-8: {error}."))
    custom_id = request.get("custom_id") if isinstance(request, dict) else None
    if not isinstance(custom_id, str) or not custom_id:
        return Line(number, problem=("invalid_request", "A line must be an object with a string custom_id."))
    return Line(number, custom_id, request, offset)
