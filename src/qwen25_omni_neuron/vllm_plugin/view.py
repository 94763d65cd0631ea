"""A view: a folder in which the Thinker of a checkpoint looks like a plain Qwen2 text model."""

import json
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from qwen25_omni_neuron.checkpoint.digests import file_digests
from qwen25_omni_neuron.checkpoint.lora import Adapter
from qwen25_omni_neuron.checkpoint.source import CONFIG_FILE, TOKENIZER_CONFIG, TOKENIZER_FILES, Checkpoint
from qwen25_omni_neuron.checkpoint.tensors import INDEX_FILE, SINGLE_FILE, weight_files
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.prompt.template import ChatTemplate
from qwen25_omni_neuron.inputs.prompt.tokenizer import read_json, tokenizer_config
from qwen25_omni_neuron.vllm_plugin.plugin import ARCHITECTURE

MARKER = ".qwen25-omni-view"
ADAPTERS_FILE = "omni_adapters.json"  # each adapter's folder, with digests that make a changed one a new view


@dataclass(frozen=True)
class View:
    """The files of a view: settings that we write, and links to the checkpoint's own files."""

    documents: dict[str, dict[str, Any]]  # written as JSON
    links: dict[str, Path]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "View":
        """Plans the view of a checkpoint, and writes nothing."""
        folder, thinker = checkpoint.folder, checkpoint.config.thinker
        # Damaged weights are found now, not after the compile.
        checkpoint.tensors().shapes().read("thinker.lm_head.weight", thinker.vocab_size, thinker.hidden_size)
        template = ChatTemplate(folder, checkpoint.config.prompt)
        tokenizer = template.tokenizer
        ends = list(checkpoint.config.prompt.eos_token_ids or [tokenizer.eos_token_id])
        ids = {
            "eos_token_id": ends if len(ends) > 1 else ends[0],
            "pad_token_id": ends[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        }
        documents: dict[str, dict[str, Any]] = {
            CONFIG_FILE: _text_config(checkpoint) | ids,
            "generation_config.json": ids,
            TOKENIZER_CONFIG: tokenizer_config(folder) | {"chat_template": template.source},
            ADAPTERS_FILE: {str(each.folder): file_digests(each.paths) for each in checkpoint.adapters},
        }
        names = _weight_names(folder) + [name for name in TOKENIZER_FILES if (folder / name).exists()]
        return cls(documents, {name: folder / name for name in names})

    def write(self, folder: Path) -> None:
        """Writes the view into a new or empty folder, or over an earlier view."""
        if folder.is_file() or (any(folder.glob("*")) and not (folder / MARKER).exists()):
            raise InputError(
                f"{folder} holds something that is not a view. Choose a new or empty folder.",
                code="folder_in_use",
            )
        folder.mkdir(parents=True, exist_ok=True)
        (folder / MARKER).touch()
        for entry in folder.iterdir():
            if entry.is_symlink() and entry.name not in self.links:
                entry.unlink(missing_ok=True)
        # Each file is swapped in whole, since another start may be reading this view.
        with tempfile.TemporaryDirectory(".partial", dir=folder, ignore_cleanup_errors=True) as drafts:
            partial = Path(drafts)
            for name, target in self.links.items():
                (partial / name).symlink_to(target)
            for name, document in self.documents.items():
                (partial / name).write_text(json.dumps(document, indent=2) + "\n")
            for entry in list(partial.iterdir()):
                entry.replace(folder / entry.name)


def adapters_of(view: Path) -> list[Adapter]:
    """Opens the adapters that are to be merged into a view's weights."""
    return list(map(Adapter, read_json(view / ADAPTERS_FILE)))


def _text_config(checkpoint: Checkpoint) -> dict[str, Any]:
    sizes = asdict(checkpoint.config.thinker)
    del sizes["mrope_section"]  # for text the three axes agree, which is plain RoPE
    return {
        "architectures": [ARCHITECTURE],
        "model_type": "qwen2",
        **sizes,
        "hidden_act": "silu",
        "max_position_embeddings": checkpoint.config.prompt.max_position_embeddings,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }


def _weight_names(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).exists():
        return [SINGLE_FILE]
    shards = weight_files(folder)
    if any(shard.parent != folder for shard in shards):
        raise InputError(
            f"{folder / INDEX_FILE} names weight files in other folders. Put them beside it.",
            code="wrong_checkpoint",
        )
    return [INDEX_FILE, *(shard.name for shard in shards)]
