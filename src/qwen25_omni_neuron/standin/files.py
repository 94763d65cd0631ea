"""Writes a stand-in's files, and replaces only what an earlier stand-in wrote."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from qwen25_omni_neuron.checkpoint.tensors import INDEX_FILE
from qwen25_omni_neuron.errors import InputError

RECORD_FILE = "standin.json"  # marks a stand-in, and lists its files
_STAGING = ".standin-unfinished"


def write_json(path: Path, value: Any) -> None:
    """Writes `value` as indented JSON."""
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> None:
    """Writes the tensors as safetensors shards of about `shard_bytes`, with only one in memory at a time."""
    shards: list[list[str]] = []
    total_bytes = 0
    remaining = iter(tensors)
    while shard := _take(remaining, shard_bytes):
        save_file(shard, folder / f"{len(shards)}.shard", metadata={"format": "pt"})
        shards.append(list(shard))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / f"{number}.shard").rename(folder / file)
        weight_map.update(dict.fromkeys(names, file))
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})
    for file in set(weight_map.values()):
        shutil.copymode(folder / INDEX_FILE, folder / file)  # safetensors lets only the owner read


def _take(tensors: Iterator[tuple[str, Tensor]], room: int) -> dict[str, Tensor]:
    taken = {}
    for name, tensor in tensors:
        taken[name] = tensor
        room -= tensor.nbytes
        if room <= 0:
            break
    return taken


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder whose files move into `folder` once all of them are written."""
    earlier, staging = earlier_files(folder), folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        names = sorted(path.name for path in staging.iterdir())
        for path in earlier:
            path.unlink()
        write_json(folder / RECORD_FILE, {"files": names})
        for name in names:
            (staging / name).replace(folder / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def earlier_files(folder: Path) -> list[Path]:
    """The files of the stand-in in `folder`, if any. Refuses a folder that is in other use."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a new or empty folder for the stand-in.")
    present = [path for path in folder.iterdir() if path.name != _STAGING]
    recorded = _recorded(folder)
    others = [path for path in present if path.name not in recorded]
    # Other weights beside a stand-in's would be read in their place.
    if blocking := [path for path in others if not recorded or path.suffix == ".safetensors"]:
        raise InputError(
            f"{folder} holds {min(blocking).name}, which is no part of a stand-in. "
            "Give a new or empty folder."
        )
    return [path for path in present if path.name in recorded]


def _recorded(folder: Path) -> set[str]:
    try:
        return set(json.loads((folder / RECORD_FILE).read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return set()
