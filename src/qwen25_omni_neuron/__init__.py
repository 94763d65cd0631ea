"""Qwen2.5-Omni on AWS Trainium: text, images, audio and video in; text and speech out."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from qwen25_omni_neuron.errors import CompiledModelError, EngineError, InputError, OmniError

if TYPE_CHECKING:
    from qwen25_omni_neuron.api.async_omni import AsyncOmni
    from qwen25_omni_neuron.api.omni import Omni
    from qwen25_omni_neuron.compilation.compiling import compile_model
    from qwen25_omni_neuron.engine.outputs import (
        AudioChunk,
        Reply,
        Score,
        Scores,
        TextDelta,
        ToolCall,
        ToolCallDelta,
    )
    from qwen25_omni_neuron.inputs.embeddings.file import Embedding
    from qwen25_omni_neuron.inputs.messages.types import Messages
    from qwen25_omni_neuron.inputs.prompt.counts import TokenCount
    from qwen25_omni_neuron.transcription.transcript import Transcript

__version__ = "0.3.0"
__all__ = [
    "AsyncOmni",
    "AudioChunk",
    "CompiledModelError",
    "Embedding",
    "EngineError",
    "InputError",
    "Messages",
    "Omni",
    "OmniError",
    "Reply",
    "Score",
    "Scores",
    "TextDelta",
    "TokenCount",
    "ToolCall",
    "ToolCallDelta",
    "Transcript",
    "compile_model",
]

# Otherwise transformers and accelerate import torch-xla, which imports the Neuron SDK before the cores
# are chosen. Both read this once, as they are imported. The SDK's own use of torch-xla does not read it.
os.environ.setdefault("USE_TORCH_XLA", "0")
# Otherwise `import torch` imports the native Neuron SDK, and any library that then asks about devices may
# start its runtime and take the cores that the ranks need. `import torch_neuronx` still works.
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")

# PyTorch takes seconds to import, and `qwen25-omni --help` needs none of it.
_HOMES = {
    "compile_model": "compilation.compiling",
    "Omni": "api.omni",
    "AsyncOmni": "api.async_omni",
    "Reply": "engine.outputs",
    "TextDelta": "engine.outputs",
    "ToolCall": "engine.outputs",
    "ToolCallDelta": "engine.outputs",
    "AudioChunk": "engine.outputs",
    "Score": "engine.outputs",
    "Scores": "engine.outputs",
    "Embedding": "inputs.embeddings.file",
    "Messages": "inputs.messages.types",
    "TokenCount": "inputs.prompt.counts",
    "Transcript": "transcription.transcript",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
