import json
from pathlib import Path

from safetensors.torch import load_file


def load_state_dict(folder):
    """Every shard that the index names is loaded whole."""
    folder = Path(folder)
    if (folder / "model.safetensors").is_file():
        return load_file(folder / "model.safetensors")
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values()
    return {name: tensor for shard in set(shards) for name, tensor in load_file(folder / shard).items()}
