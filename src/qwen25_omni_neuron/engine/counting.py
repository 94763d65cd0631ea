"""A prompt builder for a compiled folder or a model, without its weights."""

from qwen25_omni_neuron.checkpoint.source import open_checkpoint, open_origin
from qwen25_omni_neuron.compilation.folder import MANIFEST, UNFINISHED, CompiledFolder
from qwen25_omni_neuron.components.settings import make_settings
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder


def open_prompts(target: str, weights: str | None = None) -> PromptBuilder:
    """Returns the prompt builder of `target`. A model that is not compiled gets the default settings."""
    folder = CompiledFolder(target)
    if any((folder.path / name).exists() for name in (MANIFEST, UNFINISHED)):
        manifest = folder.manifest()
        checkpoint = (
            open_origin(manifest.checkpoint, weights=False)
            if weights is None
            else open_checkpoint(weights, weights=False)
        )
        settings = manifest.built_settings(checkpoint.config)
    elif weights is not None:
        raise InputError(f"--weights goes with a compiled folder, and {target} is not one. Leave it out.")
    else:
        checkpoint = open_checkpoint(target, weights=False)
        settings = make_settings(checkpoint.config)
    return PromptBuilder(
        checkpoint.folder,
        checkpoint.config,
        max_model_len=settings.max_model_len,
        max_patches=max(settings.buckets.vision),
        hears="audio" in settings.components,
    )
