"""A batch's results, which are also the record that a rerun resumes from."""

import json
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from qwen25_omni_neuron.errors import InputError, OmniError
from qwen25_omni_neuron.inputs.refusals import reason_of
from qwen25_omni_neuron.serving.batch.fingerprints import Fingerprint
from qwen25_omni_neuron.serving.batch.input import IdSet, Line
from qwen25_omni_neuron.serving.responses.input import Json

RESUME = "Run the same command again to resume."
_OPENING = b'{"id": "batch_req_'


@contextmanager
def locked(path: Path) -> Iterator[Path]:
    """Locks the output against other runs, and yields its real path."""
    if path.exists() and not path.is_file():
        raise _refusal(f"{path} is not a regular file, which a rerun needs")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path.with_name(f".{path.name}.lock")).acquire(blocking=False)
    except Timeout:
        raise _refusal(f"Another run is writing {path}") from None
    with lock:
        yield path


def replaced_file(path: Path) -> Path:
    """The file that takes an output's stale results: those whose request, model or files have changed."""
    return path.with_name(f"{path.name}.replaced")


@contextmanager
def open_output(path: Path, keeps: Callable[[Json], bool], succeeded: IdSet) -> Iterator[BinaryIO]:
    """Rewrites a locked output with only the successes that `keeps` accepts, and yields it for appending.

    Their ids are added to `succeeded`. The other successes move to `replaced_file`, so a kill loses none.
    """
    draft = path.with_name(f".{path.name}.partial")
    with path.open("a+b") as old, draft.open("wb") as new:
        try:
            old.seek(0)
            with tempfile.TemporaryFile(dir=path.parent) as stale:
                for text, result in _successes(old, path):
                    if result["custom_id"] in succeeded:
                        continue
                    if keeps(result):
                        succeeded.add(result["custom_id"])
                        new.write(text)
                    else:
                        stale.write(text)
                new.flush()
                _set_aside(stale, path)
            shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        try:
            yield new
        finally:
            with suppress(OSError):  # `write_result` has already reported any failure to write
                new.close()


def write_result(file: BinaryIO, line: Line, status: int, body: Json, made_from: Fingerprint | None) -> Json:
    """Appends one line's result, flushes it, and returns it."""
    name = uuid.uuid4().hex
    error = None
    if status != 200:
        error = {"code": body["error"]["code"], "message": body["error"]["message"], "line": line.number}
    result = {
        "id": f"batch_req_{name}",
        "custom_id": line.custom_id,
        "response": {"status_code": status, "request_id": f"req_{name}", "body": body},
        "error": error,
        "fingerprint": made_from,
    }
    try:
        file.write(json.dumps(result).encode() + b"\n")
        file.flush()
    except OSError as failure:
        message = f"Cannot write the results ({reason_of(failure)}). Make room on their disk. {RESUME}"
        raise OmniError(message, code="cannot_write") from failure
    return result


def _successes(file: BinaryIO, path: Path) -> Iterator[tuple[bytes, Json]]:
    for number, text in enumerate(file, 1):
        if not text.strip():
            continue
        try:
            result = json.loads(text)
            _, failed = result["custom_id"], result["error"] or "body" not in (result["response"] or ())
        except (ValueError, LookupError, TypeError, RecursionError):
            if _OPENING.startswith(text.strip(b"\0\r\n")[: len(_OPENING)]):
                continue  # torn by a kill
            raise _refusal(f"Line {number} of {path} is not a batch result, and would be lost") from None
        if not failed:
            yield text.rstrip() + b"\n", result


def _set_aside(stale: BinaryIO, path: Path) -> None:
    if stale.tell():
        stale.seek(0)
        with replaced_file(path).open("ab") as file:
            shutil.copymode(path, replaced_file(path))
            shutil.copyfileobj(stale, file)


def _refusal(cause: str) -> InputError:
    return InputError(f"{cause}. Choose another output file.", code="invalid_output")
