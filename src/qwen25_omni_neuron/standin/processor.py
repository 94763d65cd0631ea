"""The settings of the audio and image processors."""

from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.standin.sizes import Config

SAMPLE_RATE = 16_000
LONGEST_CLIP_SECONDS = 300


def processor_settings(sizes: ModelConfig) -> Config:
    vision = sizes.vision
    token_pixels = (vision.patch_size * vision.spatial_merge_size) ** 2
    return {
        "processor_class": "Qwen2_5OmniProcessor",
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": sizes.audio.num_mel_bins,
        "sampling_rate": SAMPLE_RATE,
        "hop_length": SAMPLE_RATE // 100,
        "n_fft": SAMPLE_RATE // 40,
        "chunk_length": LONGEST_CLIP_SECONDS,
        "return_attention_mask": True,
        "image_processor_type": "Qwen2VLImageProcessor",
        "image_mean": OPENAI_CLIP_MEAN,
        "image_std": OPENAI_CLIP_STD,
        "patch_size": vision.patch_size,
        "temporal_patch_size": vision.temporal_patch_size,
        "merge_size": vision.spatial_merge_size,
        "min_pixels": 4 * token_pixels,
        "max_pixels": 16_384 * token_pixels,
    }
