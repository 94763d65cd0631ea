"""Cases for the vision and audio encoders. Each nearly fills its bucket, and ends in a partial window."""

import math
from typing import Any

import torch
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import GraphCall
from qwen25_omni_neuron.checkpoint.config import AudioConfig, VisionConfig
from qwen25_omni_neuron.checkpoint.versions import TRANSFORMERS_5
from qwen25_omni_neuron.components.audio import graph as audio_graph
from qwen25_omni_neuron.components.calls import Work, complete
from qwen25_omni_neuron.components.vision import graph as vision_graph
from qwen25_omni_neuron.diagnostics.reference import seeded
from qwen25_omni_neuron.diagnostics.verify.cases import Case, Outputs, pinned
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.inputs.types import Pictures, Sound


def vision_cases(model: Model, _earlier: Outputs) -> list[Case]:
    """Makes an image for each of the vision encoder's buckets, and one video."""
    config, buckets = model.config.vision, model.settings.buckets.vision
    images = [_pictures(config, bucket, pairs=1, pairs_in_a_call=1) for bucket in buckets]
    return [*images, _pictures(config, buckets[0], pairs=3, pairs_in_a_call=2)]


def _pictures(config: VisionConfig, bucket: int, pairs: int, pairs_in_a_call: int) -> Case:
    side, merge = config.window_side, config.spatial_merge_size
    windows = max(1, bucket // side**2 // pairs_in_a_call)
    down = math.isqrt(windows)
    grid = (pairs, down * side - merge, windows // down * side - merge)
    patches = torch.randn(math.prod(grid), config.patch_values, generator=seeded(bucket))

    def reference(visual: Any) -> Outputs:
        output = visual(patches, grid_thw=torch.tensor([grid]))
        return {"embeddings": output.pooler_output if TRANSFORMERS_5 else output}

    def steps(runner: Any) -> Work[Tensor]:
        return pinned(runner, buckets=[bucket]).encode(Pictures(patches, grid))

    return Case(
        vision_graph.bucket_name(bucket) + (" (video)" if pairs > 1 else ""),
        reference,
        lambda runner: {"embeddings": complete(steps(runner))},
        repeatable=(lambda runner: _first_call(steps(runner))) if pairs == 1 else None,
    )


def audio_cases(model: Model, _earlier: Outputs) -> list[Case]:
    """Makes a sound for each of the audio encoder's buckets."""
    return [_sound(model.config.audio, bucket) for bucket in model.settings.buckets.audio]


def _sound(config: AudioConfig, bucket: int) -> Case:
    frames = bucket * config.chunk_frames + config.chunk_frames // 4 + 3  # a full call, then an odd tail
    features = 0.5 * torch.randn(frames, config.num_mel_bins, generator=seeded(bucket))

    def reference(tower: Any) -> Outputs:
        lengths = torch.tensor([frames])
        rows, _ = tower._get_feat_extract_output_lengths(lengths)
        output = tower(features.T.to(tower.dtype), feature_lens=lengths, aftercnn_lens=rows)
        return {"embeddings": output.last_hidden_state}

    def steps(runner: Any) -> Work[Tensor]:
        return pinned(runner, buckets=[bucket]).encode(Sound(features))

    return Case(
        audio_graph.bucket_name(bucket),
        reference,
        lambda runner: {"embeddings": complete(steps(runner))},
        repeatable=lambda runner: _first_call(steps(runner)),
    )


def _first_call(steps: Work[Tensor]) -> GraphCall:
    call = next(steps)
    return call.runner.pack([call.item])
