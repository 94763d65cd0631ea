"""Digests of each component's HLO. To refresh them: `PYTHONPATH=test python -m support.hlo_digests`."""

import hashlib
import json
import re
import sys
from pathlib import Path

from qwen25_omni_neuron.backends.lowering.lowered import lower
from qwen25_omni_neuron.checkpoint.config import parse_config
from qwen25_omni_neuron.compilation.recipes import CATALOG, graph_spec
from qwen25_omni_neuron.components.settings import make_settings
from support.hlo_sizes import decoder, whole_model

RECORD = Path(__file__).with_suffix(".json")

# Changing any of these changes the digests, so they follow no default.
BUCKETS = {
    "thinker_prefill": [(8, 64)],
    "thinker_decode": [(1, 32), (2, 64)],
    "thinker_scores": [(8, 64)],
    "talker_prefill": [(8, 4162)],
    "talker_decode": [(1, 32), (2, 4162)],
    "talker_steps": [(2, 32)],
    "vision": [64, 16384],
    "audio": [2],
    "dit": [3],
    "dit_steps": [(4, 3)],
}
VARIANTS = [(4, "bfloat16", "float32"), (1, "float32", "bfloat16")]


def _config():
    raw = whole_model(decoder(96, 50, 2, 6, 2, 101, [2, 3, 3]), decoder(48, 36, 2, 12, 4, 1100, [4, 4, 0]))
    raw["thinker_config"]["vision_config"] |= {"hidden_size": 64, "depth": 2, "fullatt_block_indexes": [1]}
    raw["thinker_config"]["audio_config"] |= {"encoder_layers": 2}
    raw["token2wav_config"] = {
        "dit_config": {"num_hidden_layers": 3, "look_backward_layers": [0], "look_ahead_layers": [1]}
    }
    return parse_config(raw, "the digests' config")


def normalised(graph):
    """All that a compiled graph depends on, without source locations and the tracer's choice of names."""
    text = re.sub(r", metadata=\{[^}]*\}", "", graph.text.partition("\n")[2])
    text = re.sub(r"^(ENTRY )?(%\S+) \(.*\{$", r"\2 {", text, flags=re.MULTILINE)
    names = {}
    text = re.sub(r"%[\w.-]+", lambda name: f"%{names.setdefault(name[0], len(names))}", text)
    constants = {number: tensor.tolist() for number, tensor in graph.constants.items()}
    interface = [graph.bucket, graph.inputs, graph.tensors, list(graph.states), constants]
    return json.dumps(interface, sort_keys=True) + text


def current():
    config = _config()
    builds = [
        make_settings(
            config,
            backend="neuron",
            tensor_parallel_size=ranks,
            max_model_len=64,
            max_num_seqs=2,
            dtype=dtype,
            speech_dtype=speech_dtype,
            buckets=BUCKETS,
        )
        for ranks, dtype, speech_dtype in VARIANTS
    ]
    digests = {name: hashlib.sha256() for name in CATALOG}
    for graph in lower([graph_spec(name, config, settings) for settings in builds for name in CATALOG]):
        digests[graph.component].update(normalised(graph).encode())
    return {
        name: {"version": CATALOG[name].graph_version, "digest": digest.hexdigest()}
        for name, digest in digests.items()
    }


def check_versions(recorded, now):
    for name in sorted(recorded.keys() & now.keys()):
        if now[name] != recorded[name] and now[name]["version"] <= recorded[name]["version"]:
            raise ValueError(
                f"The HLO of {name} changed, so compiled folders are stale. Raise VERSION in "
                f"components/{name}/graph.py above {recorded[name]['version']}, then refresh the digests."
            )


def refresh(record, now):
    check_versions(json.loads(record.read_text()), now)
    record.write_text(json.dumps(now, indent=2) + "\n")


if __name__ == "__main__":
    try:
        refresh(RECORD, current())
    except ValueError as error:
        sys.exit(str(error))
