"""Prepares a view and hands this process over to vLLM's server."""

import os
import shlex
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from qwen25_omni_neuron import __version__
from qwen25_omni_neuron.backends.neuron import sdk
from qwen25_omni_neuron.checkpoint.adapting import adapted
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.progress import Progress
from qwen25_omni_neuron.vllm_plugin import cache
from qwen25_omni_neuron.vllm_plugin.flags import Flags, as_arguments, combine, compile_flags
from qwen25_omni_neuron.vllm_plugin.view import View

DEFAULT_LENGTH = 8192
TESTED = {"vllm": "0.16.0", "vllm-neuron": "0.5.0"}
PIECES = [*TESTED, "neuronx-distributed-inference"]
INSTALL = (
    f"In this package's checkout, run `{sdk.PIP_INSTALL} '.[vllm]' "
    f"git+https://github.com/vllm-project/vllm-neuron@{TESTED['vllm-neuron']}`."
)
ARTIFACTS = "NEURON_COMPILED_ARTIFACTS"
# Without VLLM_HOST_IP, vLLM points a socket at a public address to learn its own.
ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
COMPILER_VARIABLES = (
    "NEURON_CC_FLAGS",
    "NEURON_LOGICAL_NC_CONFIG",
    "NEURON_PLATFORM_TARGET_OVERRIDE",
    "DISABLE_NEURON_CUSTOM_SCHEDULER",
    "NXD_LAYOUT_TRANSFORMATION_OPTIONS",
    "XLA_DOWNCAST_BF16",
    "XLA_USE_BF16",
)


@dataclass(frozen=True)
class VllmCommand:
    """One use of the `vllm` command, which either prints vLLM's command or runs it."""

    model: str
    revision: str | None
    settings: Flags  # from our own options
    arguments: Sequence[str]  # the user's flags for vLLM

    def prepare(self, folder: Path) -> str:
        """Writes the view, and returns the shell command that serves it."""
        view, flags = self._plan()
        folder = folder.expanduser().resolve()
        with _writing(folder):
            view.write(folder)
        assignments = [f"{name}={shlex.quote(value)}" for name, value in _environment().items()]
        path = f'PATH={shlex.quote(sysconfig.get_path("scripts"))}:"$PATH"'  # for the SDK's programs
        return " ".join([path, *assignments, shlex.join(_command(folder, flags))])

    def start(self, cache_dir: Path | None, say: Callable[[str], None]) -> None:
        """Replaces this process with vLLM's server, so that signals reach it."""
        versions = _check_installation(say)
        view, flags = self._plan()
        root = (cache_dir or cache.default_cache()).expanduser().resolve()
        folder = cache.view_folder(root, view)
        variables = {name: os.environ.get(name) for name in COMPILER_VARIABLES}
        settings = {
            "flags": compile_flags(flags),
            "versions": versions,
            "variables": variables,
            "chip": sdk.instance_family(),
        }
        artifacts = cache.artifacts_folder(root, folder, settings)
        if os.environ.get(ARTIFACTS):
            say(f"Warning: {ARTIFACTS} is ignored, as what is there would load unchecked. Use --cache-dir.")
        with _writing(root):
            view.write(folder)
            artifacts.mkdir(parents=True, exist_ok=True)
        sdk.put_scripts_on_path()
        with cache.claimed(artifacts, say):
            environment = {**os.environ, **_environment(), ARTIFACTS: str(artifacts)}
            os.execve(sys.executable, _command(folder, flags), environment)

    def _plan(self) -> tuple[View, Flags]:
        combine({}, self.arguments)  # a bad flag costs no download
        checkpoint = adapted(open_checkpoint(self.model, self.revision), Progress().warn)
        length = min(DEFAULT_LENGTH, checkpoint.config.prompt.max_position_embeddings)
        ours = {"--served-model-name": [self.model], "--max-model-len": [str(length)]}
        return View.of(checkpoint), combine(ours | self.settings, self.arguments)


def _command(view: Path, flags: Flags) -> list[str]:
    return [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(view), *as_arguments(flags)]


def _environment() -> dict[str, str]:
    return {name: os.environ.get(name) or value for name, value in ENVIRONMENT.items()}


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder} ({error.strerror}). Choose a writable folder that can hold links.",
            code="cannot_write",
        ) from error


def _check_installation(say: Callable[[str], None]) -> dict[str, str | None]:
    """Returns the versions that shape the artifacts."""
    if sdk.is_native():
        raise InputError(
            "This command needs Neuron SDK 2.31, and torch-neuronx here is the native one of a later SDK. "
            "Use `qwen25-omni serve`, which runs on both. Or make a fresh virtual environment with Python "
            f"3.11 to 3.13, best on a Neuron 2.31 image. {INSTALL}",
            code="sdk_missing",
        )
    missing = [piece for piece in PIECES if find_spec(piece.replace("-", "_")) is None]
    if missing:
        raise InputError(
            f"{sys.executable} lacks {', '.join(missing)}. {INSTALL} --prepare-only needs none of them.",
            code="sdk_missing",
        )
    _check_plugin()
    versions = {name: sdk.installed_version(name) for name in (*PIECES, *sdk.FIRST_REAL_VERSIONS, "torch")}
    for name, tested in TESTED.items():
        found = versions[name] or "of unknown version"
        if found.partition("+")[0] != tested:
            say(f"Warning: {name} {found} is untested. This command was tested with {name} {tested}.")
    if sdk.islpy_crashes_compiler():  # not refused, since cached artifacts need no compiler
        say(f"Warning: {sdk.ISLPY_CRASH} {sdk.ISLPY_CURE}")
    return versions | {"qwen25-omni-neuron": __version__}


def _check_plugin() -> None:
    plugins = metadata.entry_points(group="vllm.general_plugins")
    names = [plugin.name for plugin in plugins if plugin.value.startswith("qwen25_omni_neuron.")]
    if not names:
        raise InputError(
            "vLLM cannot find this package's plugin through PYTHONPATH. Run `pip install .` in its checkout.",
            code="sdk_missing",
        )
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and names[0] not in allowed.split(","):
        raise InputError(f"VLLM_PLUGINS leaves out {names[0]}. Add it, or unset that.", code="invalid_option")
