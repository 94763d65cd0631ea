"""Reads OpenAI Batch lines, one at a time."""

import codecs
import json
import shutil
import sqlite3
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO


class IdSet:
    """A set of custom ids, kept on disk so that memory does not grow with the batch."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE ids (id TEXT PRIMARY KEY) WITHOUT ROWID")

    def add(self, custom_id: str) -> bool:
        """Adds an id, and returns whether it is new."""
        return self._database.execute("INSERT OR IGNORE INTO ids VALUES (?)", [ascii(custom_id)]).rowcount > 0

    def __contains__(self, custom_id: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM ids WHERE id = ?", [ascii(custom_id)]).fetchone())

    def close(self) -> None:
        """Deletes the set."""
        self._database.close()


@dataclass(frozen=True)
class Line:
    """One line of the input: a request, or why it is not one."""

    number: int
    custom_id: str | None = None  # None where there is a `problem`
    request: Any = None
    problem: tuple[str, str] | None = None  # a code and a message


@contextmanager
def open_input(path: Path) -> Iterator[BinaryIO]:
    """Opens the input so that it can be read twice, first to count it. A pipe is copied."""
    with path.open("rb") as file:
        if file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            yield copy


def lines_to_run(file: BinaryIO, shard: tuple[int, int], succeeded: IdSet) -> Iterator[Line]:
    """Yields the shard's lines that have not succeeded. Shards go by custom_id, so edits move no line."""
    file.seek(0)
    with closing(IdSet()) as seen:
        for number, raw in enumerate(file, 1):
            if not (text := raw.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            line = _parse(number, text)
            if zlib.crc32(ascii(line.custom_id or number).encode()) % shard[1] != shard[0] - 1:
                continue
            if line.custom_id is not None and not seen.add(line.custom_id):
                message = (
                    f"An earlier line has the custom_id {line.custom_id!r:.200}. Give each line its own."
                )
                yield Line(number, problem=("duplicate_custom_id", message))
            elif line.custom_id is None or line.custom_id not in succeeded:
                yield line


def _parse(number: int, text: bytes) -> Line:
    try:
        request = json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        return Line(number, problem=("invalid_json", f"The line is not JSON in UTF-8: {error}."))
    custom_id = request.get("custom_id") if isinstance(request, dict) else None
    if not isinstance(custom_id, str) or not custom_id:
        return Line(number, problem=("invalid_request", "A line must be an object with a string custom_id."))
    return Line(number, custom_id, request)
