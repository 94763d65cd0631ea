"""Puts a stand-in checkpoint together."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import torch
from safetensors import SafetensorError
from torch import Tensor

from qwen25_omni_neuron.checkpoint.config import DitConfig, parse_config
from qwen25_omni_neuron.checkpoint.quiet import quiet_transformers
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.progress import Progress
from qwen25_omni_neuron.standin.config import LAYOUTS, cut_depth, processor_settings
from qwen25_omni_neuron.standin.files import earlier_files, replacing, write_json, write_shards
from qwen25_omni_neuron.standin.plan import StandinPlan, plan_like, plan_with_thinker, tiny_plan
from qwen25_omni_neuron.standin.template import with_media
from qwen25_omni_neuron.standin.tokenizer import save_tokenizer
from qwen25_omni_neuron.standin.weights import RandomWeights, empty_model
from qwen25_omni_neuron.validation import check_choice, check_whole

_SHARD_BYTES = 500_000_000
_SILENT = Progress(False)


def write_standin(
    folder: Path,
    *,
    like: Path | str | None = None,
    layers: int | None = None,
    thinker: str | None = None,
    layout: Literal["7b", "3b"] = "7b",
    seed: int = 0,
    progress: Progress = _SILENT,
) -> None:
    """Writes a checkpoint with random weights: tiny, and with the head counts of `layout`.

    `like` is a folder or a hub name whose config gives the sizes instead, and its tokenizer. `thinker` is
    the hub name or folder of a chat model to use as the Thinker. `layers` cuts every stack to at most that
    depth.
    """
    folder = Path(folder)
    _check_options(like, layers, thinker, layout, seed)
    try:
        earlier_files(folder)  # refuse before any download
        with quiet_transformers():
            if like is not None:
                plan = plan_like(like, progress)
            elif thinker is not None:
                progress.say(f"Loading {thinker} ...")
                plan = plan_with_thinker(str(thinker), layout)
            else:
                plan = tiny_plan(layout)
            if layers is not None:
                cut_depth(plan.config, layers)
            with replacing(folder) as staging:
                _write(staging, plan, seed, progress)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot write the stand-in to {folder} ({error}). Give a writable folder with enough room."
        ) from error


def _check_options(like: object, layers: object, thinker: object, layout: str, seed: object) -> None:
    check_choice("layout", layout, LAYOUTS)
    check_whole("layers", 1 if layers is None else layers, 1)
    if type(seed) is not int:
        raise InputError(f"seed is {seed!r}. Give a whole number.")
    if like is not None and (thinker is not None or layout != "7b"):
        raise InputError("like sets every size, the Thinker's too. Give only one source.", option="like")
    if thinker is not None and layers is not None:
        raise InputError("layers would cut the trained Thinker and spoil it. Leave it out.", option="layers")


def _write(folder: Path, plan: StandinPlan, seed: int, progress: Progress) -> None:
    write_json(folder / "config.json", plan.config)
    weights = RandomWeights(empty_model(plan.config), seed, plan.tokenizer.vocab_size)
    sizes = parse_config(plan.config, "the stand-in")
    assert sizes.speech is not None
    write_json(folder / "preprocessor_config.json", processor_settings(sizes))
    write_json(folder / "chat_template.json", {"chat_template": with_media(plan.text_template)})
    save_tokenizer(plan.tokenizer, folder)
    voices = weights.voices(sizes.speech.dit, sizes.speech.talker.tts_text_pad_token_id)
    torch.save(voices, folder / "spk_dict.pt")
    # Even a tiny stand-in has several shards, as the real checkpoints do.
    shard_bytes = min(_SHARD_BYTES, weights.model.num_parameters() // 2)
    write_shards(folder, _tensors(plan, weights, sizes.speech.dit, progress), shard_bytes)


def _tensors(
    plan: StandinPlan, weights: RandomWeights, dit: DitConfig, progress: Progress
) -> Iterator[tuple[str, Tensor]]:
    wanted = weights.shapes(dit)
    with progress.task("Writing the stand-in", len(wanted), "tensors") as advance:
        for name, shape in wanted.items():
            yield name, plan.trained[name] if name in plan.trained else weights.make(name, shape)
            advance()
