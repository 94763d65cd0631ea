"""What a stand-in is made from: tiny sizes, a real checkpoint's sizes, or a trained chat model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from tokenizers import processors
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils import logging

from qwen25_omni_neuron.checkpoint.config import rope_theta
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.checkpoint.versions import TRANSFORMERS_5
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.prompt.tokenizer import load_tokenizer
from qwen25_omni_neuron.progress import Progress
from qwen25_omni_neuron.standin.config import Config, rotary, tiny_config
from qwen25_omni_neuron.standin.template import CHATML
from qwen25_omni_neuron.standin.tokenizer import assign_ids, omni_tokenizer, small_tokenizer

_KEPT_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
    "rms_norm_eps",
    "vocab_size",
)


@dataclass(frozen=True)
class StandinPlan:
    """The config, tokenizer, chat template and trained weights of a stand-in that is yet to be written."""

    config: Config
    tokenizer: Any
    text_template: str = CHATML
    trained: Mapping[str, Tensor] = field(default_factory=dict)  # every other tensor is random


def tiny_plan(layout: str) -> StandinPlan:
    """Plans a tiny stand-in with the head counts of `layout`, "7b" or "3b"."""
    return _with_small_tokenizer(tiny_config(layout))


def plan_like(source: Path | str, progress: Progress) -> StandinPlan:
    """Takes the sizes and the tokenizer of a folder or a hub name. No weights are fetched."""
    checkpoint = open_checkpoint(source, weights=False)
    if checkpoint.config.speech is None:
        raise InputError(
            f"The config of {source} has no Talker. Give a whole Qwen2.5-Omni model.", code="wrong_checkpoint"
        )
    if not _has_tokenizer(checkpoint.folder):
        progress.say(f"{source} has no complete tokenizer, so the stand-in gets a small one of its own.")
        return _with_small_tokenizer(checkpoint.raw_config())
    return StandinPlan(checkpoint.raw_config(), load_tokenizer(checkpoint.folder))


def _with_small_tokenizer(config: Config) -> StandinPlan:
    tokenizer = small_tokenizer()
    assign_ids(config, tokenizer)
    return StandinPlan(config, tokenizer)


def _has_tokenizer(folder: Path) -> bool:
    files = {path.name for path in folder.iterdir()}
    has_vocabulary = "tokenizer.json" in files or {"vocab.json", "merges.txt"} <= files
    return has_vocabulary and "tokenizer_config.json" in files


def plan_with_thinker(source: str, layout: str) -> StandinPlan:
    """Plans a tiny stand-in whose Thinker is the trained Llama or Qwen2 chat model `source`."""
    sizes = _load(AutoConfig.from_pretrained, source)
    if problem := _mismatch(sizes):
        raise _unsuitable(source, problem)
    # In transformers 5, only the generic class splits text as the model's tokenizer.json says.
    original = _load((PreTrainedTokenizerFast if TRANSFORMERS_5 else AutoTokenizer).from_pretrained, source)
    if not (original.is_fast and original.chat_template and original.eos_token):
        raise _unsuitable(source, "it lacks a chat template, an end token or a tokenizer.json")
    model, report = _load(
        AutoModelForCausalLM.from_pretrained, source, dtype="auto", output_loading_info=True
    )
    if report["missing_keys"]:
        raise _unsuitable(source, f"its weights lack {min(report['missing_keys'])}")

    config, tokenizer = tiny_config(layout, _text_config(sizes)), _with_markers(original)
    assign_ids(config, tokenizer)
    thinker = config["thinker_config"]
    thinker["eos_token_id"] = model.generation_config.eos_token_id or tokenizer.eos_token_id
    tensors = _thinker_tensors(model, thinker["text_config"]["vocab_size"])
    return StandinPlan(config, tokenizer, original.get_chat_template(), tensors)


def _load(load: Callable[..., Any], source: str, **options: Any) -> Any:
    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        return load(source, trust_remote_code=False, **options)
    except Exception as error:  # the hub, tokenizers and safetensors share no base class
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot load the chat model {source} ({reason}). Check the name or folder, and the connection.",
            code="unreadable_model",
        ) from error
    finally:
        if bars:
            logging.enable_progress_bar()


def _mismatch(sizes: Any) -> str | None:
    """Says why the Thinker's layers cannot reproduce this model, or returns None if they can."""
    if sizes.model_type not in ("llama", "qwen2"):
        return f"its model_type is {sizes.model_type!r}"
    head_size = sizes.hidden_size // sizes.num_attention_heads
    rope = sizes.rope_scaling or {}
    features = {
        "quantized weights": getattr(sizes, "quantization_config", None),
        "scaled rotary positions": rope.get("rope_type", rope.get("type", "default")) != "default",
        "a sliding window": getattr(sizes, "use_sliding_window", False),
        "output or MLP biases": getattr(sizes, "attention_bias", False) or getattr(sizes, "mlp_bias", False),
        f"the activation {sizes.hidden_act!r}": sizes.hidden_act != "silu",
        "heads that do not span its width": (getattr(sizes, "head_dim", None) or head_size) != head_size,
    }
    return next((f"it has {feature}" for feature, present in features.items() if present), None)


def _unsuitable(source: str, problem: str) -> InputError:
    return InputError(
        f"{source} cannot be the Thinker: {problem}. "
        "Use a plain Llama or Qwen2 chat model, such as HuggingFaceTB/SmolLM2-135M-Instruct.",
        code="wrong_checkpoint",
    )


def _text_config(sizes: Any) -> Config:
    # Text has the same position on all three axes, so any split gives the source's rotary.
    frequencies = sizes.hidden_size // sizes.num_attention_heads // 2
    spatial = frequencies * 3 // 8
    kept = {name: getattr(sizes, name) for name in _KEPT_SIZES} | {"rope_theta": rope_theta(sizes)}
    return {**kept, "rope_scaling": rotary([frequencies - 2 * spatial, spatial, spatial])}


def _with_markers(original: Any) -> Any:
    backend = original.backend_tokenizer
    # A chat template writes its own opening token, and the processor would add a second.
    backend.post_processor = processors.ByteLevel(trim_offsets=False)
    return omni_tokenizer(
        backend,
        bos_token=original.bos_token,
        eos_token=original.eos_token,
        pad_token=original.pad_token or original.eos_token,
    )


def _thinker_tensors(model: Any, vocab_size: int) -> dict[str, Tensor]:
    tensors = model.state_dict()
    for name, weight in list(tensors.items()):
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            tensors.setdefault(name.removesuffix("weight") + "bias", weight.new_zeros(len(weight)))
    embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    extra = vocab_size - len(head)
    # Each new id copies a trained token's embedding. Its logit is the mean of all, so never the largest.
    borrowed = torch.linspace(0, len(embedding) - 1, extra).long()
    tensors["model.embed_tokens.weight"] = torch.cat([embedding, embedding[borrowed]])
    tensors["lm_head.weight"] = torch.cat([head, head.float().mean(0).to(head.dtype).expand(extra, -1)])
    return {f"thinker.{name}": tensor for name, tensor in tensors.items()}
