"""Notices when a checkpoint's files are replaced under a loaded model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qwen25_omni_neuron.checkpoint.source import Checkpoint
from qwen25_omni_neuron.checkpoint.tensors import Stamp, file_stamp, weight_files
from qwen25_omni_neuron.checkpoint.voices import VOICES_FILE
from qwen25_omni_neuron.errors import EngineError


class FileWatch:
    """Detects changed weight files, so that a component loaded late gets the same weights as the rest."""

    def __init__(self) -> None:
        self._stamps: dict[Path, Stamp | None] = {}

    def add(self, checkpoint: Checkpoint) -> None:
        """Remembers a checkpoint's weight files and voices as they are now."""
        for file in [*weight_files(checkpoint.folder), *checkpoint.folder.glob(VOICES_FILE)]:
            self._stamps.setdefault(file, file_stamp(file))

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises after the block if a file has changed, in place of any error of the block itself."""
        try:
            yield
        finally:
            for file, stamp in list(self._stamps.items()):
                if file_stamp(file) != stamp:
                    raise EngineError(
                        f"{file} has been replaced or removed since the model was loaded. Load it again.",
                        code="weights_replaced",
                    )
