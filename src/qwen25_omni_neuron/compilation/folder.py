"""A compiled folder on disk. Whatever is written there appears whole or not at all."""

import hashlib
import json
import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from qwen25_omni_neuron.backends.protocol import CACHE
from qwen25_omni_neuron.checkpoint.source import Origin
from qwen25_omni_neuron.compilation.manifest import Manifest, Recipe, fingerprint
from qwen25_omni_neuron.errors import CompiledModelError, InputError
from qwen25_omni_neuron.progress import Progress

MANIFEST = "manifest.json"
UNFINISHED = "unfinished.json"  # the manifest of a compile that has begun and not ended
CHECKSUMS = "checksums.json"
LOGS = "compiler-logs"
LOCK = ".qwen25-omni.lock"


class CompiledFolder:
    """Reads and writes the manifests and the graphs in one folder."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()

    def manifest(self) -> Manifest:
        """The manifest of the finished build."""
        if not self.path.is_dir():
            raise InputError(
                f"There is no folder {self.path}. Make it with: qwen25-omni compile MODEL {self.path}",
                code="missing_file",
            )
        manifest = self.read(MANIFEST)
        if manifest is not None:
            return manifest
        if (self.path / UNFINISHED).exists():
            raise CompiledModelError(
                f"The compile into {self.path} has not finished. Run it again, and it will resume.",
                code="not_compiled",
            )
        raise CompiledModelError(
            f"{self.path} is not a compiled folder: it has no {MANIFEST}. "
            "Make one with `qwen25-omni compile MODEL OUT`, and give OUT here.",
            code="not_compiled",
        )

    def read(self, name: str) -> Manifest | None:
        """Reads MANIFEST or UNFINISHED, or returns None if that file is not there."""
        try:
            return Manifest.from_json((self.path / name).read_bytes(), str(self.path / name))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise InputError(
                f"{self.path / name} cannot be read: {error.strerror}.", code="unreadable_file"
            ) from error

    def compile_command(self, origin: Origin) -> str:
        """The shell command that compiles `origin` into this folder again."""
        return shlex.join(["qwen25-omni", "compile", origin.path or origin.name, str(self.path)])

    def graphs(self, component: str, recipe: Recipe) -> Path:
        """The folder for a component's graphs that were built to this recipe."""
        return self.path / "graphs" / f"{component}-{fingerprint(recipe)}"

    def failure_log(self, component: str) -> Path:
        """The file that says why some of a component's optional graphs were left out."""
        return self.path / f"{component}-optional-graphs.txt"

    def damage(self, component: str, recipe: Recipe) -> str | None:
        """What is wrong with a component's files, or None where they are as they were built."""
        folder = self.graphs(component, recipe)
        try:
            checksums = json.loads((folder / CHECKSUMS).read_bytes())
            if not checksums:
                return f"{folder / CHECKSUMS} lists no files"
            for name, checksum in checksums.items():
                if _checksum(folder / name) != checksum:
                    return f"{folder / name} has changed since it was built"
        except FileNotFoundError as error:
            return f"{error.filename} is missing"
        except (OSError, ValueError, AttributeError):
            return f"the files in {folder} cannot be read"
        return None

    def _check_ours(self) -> None:
        """Refuses a folder that holds anything but a compiled model, as compiling deletes stale files."""
        names = {entry.name for entry in self.path.glob("*")} - {"lost+found", f"{UNFINISHED}.partial"}
        ours = LOCK in names or {MANIFEST, "graphs"} <= names or UNFINISHED in names
        if self.path.is_file() or (names and not ours):
            raise InputError(
                f"{self.path} holds something that is not a compiled model. Choose a new or empty folder.",
                code="folder_in_use",
            )

    @contextmanager
    def claimed(self, progress: Progress) -> Iterator[None]:
        """Locks the folder against other compiles. The lock ends with its process, however that ends."""
        self._check_ours()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            progress.say(f"Another compile is writing to {self.path}. Waiting for it to end.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def write(self, name: str, manifest: Manifest) -> None:
        """Writes MANIFEST or UNFINISHED in one step, so that no reader sees half of it."""
        temporary = self.path / f"{UNFINISHED}.partial"
        temporary.write_text(manifest.to_json())
        _sync(temporary)
        temporary.replace(self.path / name)

    @contextmanager
    def building(self, component: str, recipe: Recipe) -> Iterator[tuple[Path, Path]]:
        """Yields folders for graphs and for logs. If the block ends well, the first is put in place.

        Both are empty, but for the compiler's cache from an attempt that did not end well.
        """
        final = self.graphs(component, recipe)
        partial, logs = final.with_name(f"{component}.partial"), self.path / LOGS / component
        shutil.rmtree(partial, ignore_errors=True)
        for entry in set(logs.glob("*")) - {logs / CACHE}:
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        for folder in (partial, logs):
            folder.mkdir(parents=True, exist_ok=True)
        try:
            yield partial, logs
            files = sorted(file for file in partial.rglob("*") if file.is_file())
            checksums = {file.relative_to(partial).as_posix(): _checksum(file) for file in files}
            (partial / CHECKSUMS).write_text(json.dumps(checksums))
            for file in (*files, partial / CHECKSUMS):
                _sync(file)
            shutil.rmtree(final, ignore_errors=True)
            partial.rename(final)
            shutil.rmtree(logs, ignore_errors=True)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def finish(self, manifest: Manifest) -> None:
        """Makes the build current and deletes stale graphs. Those of a left-out component are kept."""
        (self.path / UNFINISHED).replace(self.path / MANIFEST)
        shutil.rmtree(self.path / LOGS, ignore_errors=True)
        stale = set(self.path.glob("graphs/*.partial"))
        for component, recipe in manifest.components.items():
            stale |= set(self.path.glob(f"graphs/{component}-*")) - {self.graphs(component, recipe)}
        for folder in stale:
            shutil.rmtree(folder, ignore_errors=True)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
