"""A model whose runners are the real ones, and whose weights, graphs and vocoder give only zeros."""

from collections.abc import Mapping
from concurrent.futures import Future
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from cachetools import LRUCache
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import GraphCall, Outputs
from qwen25_omni_neuron.checkpoint.config import ModelConfig, VocoderConfig
from qwen25_omni_neuron.checkpoint.voices import Voice
from qwen25_omni_neuron.compilation.recipes import CATALOG
from qwen25_omni_neuron.components.settings import Settings
from qwen25_omni_neuron.components.vocoder.layers import Carry, Memory
from qwen25_omni_neuron.components.vocoder.runner import Vocoder
from qwen25_omni_neuron.diagnostics.lower.projection.graphs import GraphName, GraphSummary
from qwen25_omni_neuron.engine.grammar.compiler import GrammarCompiler

SPEAKING = ("thinker", "talker", "dit")
VOCODER_REACH = 34  # `Vocoder.reach`, at the real sizes
_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16, "s32": torch.int32}


class BlankModel:
    """Stands in for `Model`, with only what the stages of a reply use."""

    def __init__(
        self, graphs: Mapping[GraphName, GraphSummary], config: ModelConfig, settings: Settings
    ) -> None:
        self.config, self.settings, self._graphs = config, settings, graphs
        self._runners = {
            name: CATALOG[name].runner(partial(self._call, name), config.of(name), settings, _Zeros())
            for name in dict.fromkeys(component for component, _ in graphs)
        }
        if self.has("dit"):
            self._runners["vocoder"] = _SilentVocoder(config.of("vocoder"))
        for name, runner in self._runners.items():
            runner.component = name
        tokenizer = SimpleNamespace(
            backend_tokenizer=Tokenizer(WordLevel({"a": 0}, "a")), get_added_vocab=dict
        )
        self.prompts = SimpleNamespace(tokenizer=tokenizer)
        self.grammars = GrammarCompiler(tokenizer, config.thinker.vocab_size, end_tokens=())
        self.media_cache = LRUCache[Any, Tensor](0)  # so that each recording encodes its clip
        self.weights = SimpleNamespace(voice=self._voice, config_of=config.of)

    def runner(self, name: str) -> Any:
        """The runner of a component or of the vocoder."""
        return self._runners[name]

    def has(self, *components: str) -> bool:
        """Whether all of these run on the device."""
        return self._runners.keys() >= set(components)

    def _voice(self, name: str) -> Voice:
        dit = self.config.of("dit")
        return Voice(name, 0, _zeros((1, dit.enc_emb_dim)), _zeros((1, dit.block_size, dit.mel_dim)))

    def _call(self, component: str, call: GraphCall) -> Future[Outputs]:
        arrays, done = self._graphs[component, call.bucket].outputs, Future[Outputs]()
        done.set_result(tuple(_zeros(each.shape, _DTYPES[each.dtype]) for each in arrays))
        return done


@cache
def _zeros(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)


class _Zeros:
    """Weights that take no memory."""

    def read(self, name: str, *shape: int) -> Tensor:
        return _zeros(shape).as_subclass(_NeverCopied)


class _NeverCopied(Tensor):
    """A tensor whose `clone` is itself. The Thinker's runner would clone gigabytes of embeddings."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def clone(self, **_: Any) -> Tensor:
        return self


class _SilentVocoder(Vocoder):
    """A vocoder that returns zeros: as many from each call as the real vocoder, to within a frame."""

    def __init__(self, config: VocoderConfig) -> None:
        self.samples_per_frame, self.reach = config.samples_per_frame, VOCODER_REACH
        self._mel_dim, self._network = config.mel_dim, self
        self.samples_made = 0

    def __call__(self, rows: Tensor, memory: Memory, last: bool) -> Tensor:
        rows = torch.cat([memory[self].rows, rows]) if memory else rows
        ready = len(rows) if last else max(0, len(rows) - self.reach)
        memory[self] = Carry(rows[ready:])
        self.samples_made += ready * self.samples_per_frame
        return torch.zeros(ready, self.samples_per_frame)

    def furthest(self, row: int) -> int:
        return row // self.samples_per_frame + self.reach
