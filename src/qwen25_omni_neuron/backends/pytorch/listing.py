"""What `compile` stores for a back end that has no compiler."""

import json
from pathlib import Path

from qwen25_omni_neuron.backends.protocol import GraphSpec
from qwen25_omni_neuron.progress import Advance


def list_graphs(spec: GraphSpec, folder: Path, advance: Advance) -> None:
    """Writes each bucket's inputs to graphs.json. The module itself is built anew at every load."""
    signatures = {}
    for bucket, inputs in spec.buckets.items():
        signatures[bucket] = [f"{tensor.dtype}{list(tensor.shape)}" for tensor in inputs]
        advance()
    (folder / "graphs.json").write_text(json.dumps(signatures, indent=1))
