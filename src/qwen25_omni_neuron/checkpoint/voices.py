"""The voices in `spk_dict.pt`."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.config import DitConfig
from qwen25_omni_neuron.errors import InputError

VOICES_FILE = "spk_dict.pt"


@dataclass(frozen=True, eq=False)
class Voice:
    """What the Talker and the DiT need in order to speak as one speaker."""

    name: str
    token_id: int  # a row of the Thinker's embeddings, which tells the Talker who speaks
    embedding: Tensor  # [1, 192]
    reference_mel: Tensor  # [1, frames, 80]


def read_voices(folder: Path, config: DitConfig) -> dict[str, Voice]:
    """Reads a checkpoint's voices, by name."""
    path = folder / VOICES_FILE
    if not path.exists():
        raise InputError(
            f"Speech needs {path}, which is missing. "
            "Copy it from the original checkpoint, or ask for text alone.",
            code="missing_file",
        )
    try:
        # Without weights_only, a pickle can run code.
        stored = torch.load(path, map_location="cpu", weights_only=True)
        return {
            name: Voice(
                name,
                int(entry["bos_token"]),
                entry["cond"].detach().float().reshape(1, config.enc_emb_dim),
                entry["ref_mel"].detach().float().reshape(1, -1, config.mel_dim),
            )
            for name, entry in stored.items()
        }
    except Exception as error:
        raise InputError(
            f"{path} is not a table of voices ({type(error).__name__}). "
            "Copy it from the original checkpoint.",
            code="damaged_checkpoint",
        ) from error
