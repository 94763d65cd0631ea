"""Decodes a recording in a media worker, which hands over each piece as soon as it has written it."""

import asyncio
import math
import struct
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import astuple, replace
from functools import partial
from itertools import starmap
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from qwen25_omni_neuron.api.lanes import POLL_SECONDS
from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.access import Access
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder
from qwen25_omni_neuron.inputs.sources.opening import using_tmpdir
from qwen25_omni_neuron.serving.media_workers.worker import renew_time
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.transcription.pieces import Piece
from qwen25_omni_neuron.transcription.recording import Recording, decode
from qwen25_omni_neuron.transcription.task import Task

ALLOWANCE_SECONDS = 600  # the decoder's time limit is renewed after each span of this much sound
_PIECE = struct.Struct("4q")
_FILES = ("samples", "pieces")


class Decoding:
    """A recording that a worker is still decoding. One file has its samples, and another lists its pieces."""

    def __init__(self, job: asyncio.Future[Recording], samples: IO[bytes], listed: IO[bytes]) -> None:
        self.job, self.descriptor, self._listed = job, samples.fileno(), listed
        self.pieces: list[Piece] = []
        self._unread = b""

    def more_to_come(self) -> bool:
        """Adds the newly listed pieces to `pieces`, and says if the job goes on. Raises its error."""
        self._unread += self._listed.read()
        whole = len(self._unread) - len(self._unread) % _PIECE.size
        self.pieces += starmap(Piece, _PIECE.iter_unpack(self._unread[:whole]))
        self._unread = self._unread[whole:]
        return not (self.job.done() and self.job.result())


@asynccontextmanager
async def decoding(service: Service, source: bytes | str, task: Task) -> AsyncIterator[Decoding]:
    """Yields once there is a first piece, or none to come. The block's end stops the job."""
    item = MediaItem("audio", source, {}, "`file`", service.access)
    with ExitStack() as stack:
        with service.admission.preparing():
            with using_tmpdir():
                folder = TemporaryDirectory(prefix="qwen25-omni-")
                stack.callback(folder.cleanup)
                samples, listed = (
                    stack.enter_context(Path(folder.name, name).open("w+b")) for name in _FILES
                )
            work = partial(_decode, item, task, Path(folder.name))
            allowances = math.ceil(limits.MAX_SECONDS / ALLOWANCE_SECONDS)
            job = asyncio.ensure_future(service.media.decode([item], work, allowances))
            stack.callback(job.cancel)
            job.add_done_callback(lambda _: folder.cleanup())  # so that a kill leaves nothing behind
            found = Decoding(job, samples, listed)
            while found.more_to_come() and not found.pieces:
                await asyncio.wait([job], timeout=POLL_SECONDS)
        yield found


def _decode(item: MediaItem, task: Task, folder: Path, access: Access, builder: PromptBuilder) -> Recording:
    """Decodes into `folder`. A restarted job writes the same bytes in place, so readers see no change."""
    with ExitStack() as stack:
        with using_tmpdir():
            samples, listed = (stack.enter_context((folder / name).open("r+b")) for name in _FILES)
        allowances = 1

        def on_written(seconds: float, pieces: list[Piece]) -> None:
            nonlocal allowances
            listed.writelines(_PIECE.pack(*astuple(piece)) for piece in pieces)
            listed.flush()
            if seconds > allowances * ALLOWANCE_SECONDS:
                allowances += 1
                renew_time()

        return decode(replace(item, access=access), task, builder, samples, on_written)
