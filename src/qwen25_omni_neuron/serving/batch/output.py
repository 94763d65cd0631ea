"""A batch's results, which are also the record that a rerun resumes from."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from qwen25_omni_neuron.errors import InputError, OmniError
from qwen25_omni_neuron.inputs.refusals import reason_of
from qwen25_omni_neuron.serving.batch.input import IdSet, Line

RESUME = "Run the same command again to resume."
_OPENING = b'{"id": "batch_req_'


@contextmanager
def open_output(path: Path, succeeded: IdSet) -> Iterator[BinaryIO]:
    """Locks the output, keeps only its successes, and adds their ids to `succeeded`. A kill loses none."""
    if path.exists() and not path.is_file():
        raise _refusal(f"{path} is not a regular file, which a rerun needs")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    try:
        lock = FileLock(path.with_name(f".{path.name}.lock")).acquire(blocking=False)
    except Timeout:
        raise _refusal(f"Another run is writing {path}") from None
    with lock, path.open("a+b") as old, draft.open("wb") as new:
        try:
            old.seek(0)
            new.writelines(_successes(old, path, succeeded))
            new.flush()
            shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        try:
            yield new
        finally:
            with suppress(OSError):  # only what `write_result` has reported can be left to flush
                new.close()


def write_result(file: BinaryIO, line: Line, status: int, body: Any) -> None:
    """Appends one line's result, and flushes it."""
    name = uuid.uuid4().hex
    error = None
    if status != 200:
        error = {"code": body["error"]["code"], "message": body["error"]["message"], "line": line.number}
    result = {
        "id": f"batch_req_{name}",
        "custom_id": line.custom_id,
        "response": {"status_code": status, "request_id": f"req_{name}", "body": body},
        "error": error,
    }
    try:
        file.write(json.dumps(result).encode() + b"\n")
        file.flush()
    except OSError as failure:
        message = f"Cannot write the results ({reason_of(failure)}). Make room on their disk. {RESUME}"
        raise OmniError(message, code="cannot_write") from failure


def _successes(file: BinaryIO, path: Path, succeeded: IdSet) -> Iterator[bytes]:
    for number, text in enumerate(file, 1):
        if not text.strip():
            continue
        try:
            result = json.loads(text)
            custom_id, failed = result["custom_id"], result["error"] or not result["response"]
        except (ValueError, LookupError, TypeError, RecursionError):
            if _OPENING.startswith(text.strip(b"\0\r\n")[: len(_OPENING)]):
                continue  # torn by a kill
            raise _refusal(f"Line {number} of {path} is not a batch result, and would be lost") from None
        if not failed and succeeded.add(custom_id):
            yield text.rstrip() + b"\n"


def _refusal(cause: str) -> InputError:
    return InputError(f"{cause}. Choose another output file.", code="invalid_output")
