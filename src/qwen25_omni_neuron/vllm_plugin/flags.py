"""Builds vLLM's command line: the flags that the Thinker needs, which the user's own flags override."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from qwen25_omni_neuron.errors import InputError

Flags = dict[str, list[str]]  # each flag, with its values

ADDITIONAL = "--additional-config"
NEEDED: Flags = {
    "--worker-cls": ["qwen25_omni_neuron.vllm_plugin.worker.OmniThinkerWorker"],
    "--no-enable-prefix-caching": [],  # it needs a paged cache
    "--chat-template-content-format": ["string"],  # the template never sees a part, so writes no media marker
    # The device's sampler ignores seeds, penalties and all else but temperature, top-k and top-p.
    ADDITIONAL: [json.dumps({"override_neuron_config": {"on_device_sampling_config": None}})],
}
# Any flag that is not known to leave the artifacts alone is taken to shape them.
_SERVING_ONLY = re.compile(
    r"--(no-)?(host|port|uds|api-key|served-model-name|root-path|middleware|response-role|seed"
    r"|(ssl|allowed|uvicorn|chat-template|tool|disable-log|enable-log|disable-uvicorn)(-.*)?"
    r"|allow-credentials|max-log-len|enable-auto-tool-choice|(override-)?generation-config(\..*)?)"
)
_REFUSED = {
    "--config": "Write its settings as flags, so that they count in the cache key.",
    "--model": "Give the model before the `--`.",
}
_invalid = partial(InputError, code="invalid_option")


def combine(ours: Flags, arguments: Sequence[str]) -> Flags:
    """Lays the user's flags over ours. `--additional-config` is merged key by key."""
    flags = ours | NEEDED
    additional = json.loads(flags.pop(ADDITIONAL)[0])
    theirs: Flags = {}
    for name, values in _split(arguments):
        if name in _REFUSED:
            raise _invalid(f"vLLM's {name} cannot be used here. {_REFUSED[name]}")
        if name.partition(".")[0] == ADDITIONAL:
            additional = _merged(additional, _additional(name, values))
            continue
        flags.pop(name, None)
        flags.pop(f"--no-{name[2:]}", None)
        repeats = name == "--middleware" or name.endswith("+")
        opposite = f"--{name[5:]}" if name.startswith("--no-") else f"--no-{name[2:]}"
        if opposite in theirs or (theirs.get(name, values) != values and not repeats):
            problem = f"vLLM's {name} is given more than once, with different values, and keeps only the last"
            raise _invalid(f"{problem}. Give it once.")
        earlier = theirs.pop(name, None)
        theirs[name] = [*earlier, name, *values] if repeats and earlier else values
    return flags | {ADDITIONAL: [json.dumps(additional, sort_keys=True)]} | theirs


def compile_flags(flags: Flags) -> Flags:
    """Selects the flags that may change the compiled artifacts."""
    return {name: values for name, values in flags.items() if not _SERVING_ONLY.fullmatch(name)}


def as_arguments(flags: Flags) -> list[str]:
    """Writes flags as the words of a command line."""
    words = []
    for name, values in flags.items():
        dashed = len(values) == 1 and values[0].startswith("-")
        words += [f"{name}={values[0]}"] if dashed else [name, *values]
    return words


def _split(arguments: Sequence[str]) -> list[tuple[str, list[str]]]:
    flags: list[tuple[str, list[str]]] = []
    for word in arguments:
        if re.match(r"--?[A-Za-z]", word):
            name, equals, value = word.partition("=")
            flags.append((_canonical(name), [value] if equals else []))
        elif flags:
            flags[-1][1].append(word)
        else:
            raise _invalid(f"{word!r} is not a flag. Give one MODEL, then `--`, then vLLM's flags.")
    return flags


def _canonical(name: str) -> str:
    """Returns a flag's full name. vLLM also accepts underscores, short forms and unambiguous prefixes."""
    head, dot, keys = name.partition(".")
    head = head.replace("_", "-")
    for shortest, whole in (("--add", ADDITIONAL), ("--ho", "--host"), ("--api-k", "--api-key")):
        if head.startswith(shortest) and whole.startswith(head):
            head = whole
    return {"-tp": "--tensor-parallel-size"}.get(head, head) + dot + keys


def _additional(name: str, values: list[str]) -> dict[str, Any]:
    """Parses `--additional-config`, given as a JSON object or as `--additional-config.key.key VALUE`."""
    value: Any = " ".join(values)
    with suppress(ValueError):
        value = json.loads(value)
    if name.endswith("+"):
        value = " ".join(values).split(",")
    for key in reversed(name.removesuffix("+").split(".")[1:]):
        value = {key: value}
    if len(values) != 1 or not isinstance(value, dict):
        raise _invalid(f"{name} takes one JSON value, not {values}. Put an object in single quotes.")
    return value


def _merged(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: _merged(base.get(key), value) for key, value in over.items()}
