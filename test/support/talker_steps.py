"""The Talker's calls of several steps, against single calls and the host's sampler."""

import torch

from qwen25_omni_neuron.components.decoder.runner import Run
from qwen25_omni_neuron.components.talker.graph import NO_CODE
from qwen25_omni_neuron.components.talker.runner import StepsRun
from qwen25_omni_neuron.engine.sampling.sampler import Sampler
from support.measures import relative_error
from support.runners import blocks_of

TOLERANCE = 2e-5


def code_sampler(seed, temperature, history=(0,), forbidden=range(8194, 8448), vocabulary=8448):
    """With the reference's settings."""
    options = {"top_k": 40, "top_p": 0.8, "repetition_penalty": 1.05, "history": history}
    generator = torch.Generator().manual_seed(seed)
    return Sampler(generator, vocabulary, temperature=temperature, forbidden=forbidden, **options)


class Voice:
    """A request with a prompt of 9 + `request` rows, and different states and positions in every row."""

    def __init__(self, runner, request, temperature):
        generator = torch.Generator().manual_seed(request)
        self.states = torch.randn(32, runner.config.embedding_size, generator=generator)
        self.positions = torch.randint(0, 60, (3, 32), generator=generator)
        self.request, self.length, self.code, self.sampler = (
            request,
            0,
            NO_CODE,
            code_sampler(request, temperature),
        )
        self.step(runner, 9 + request)

    def place(self, count):
        rows, self.length = slice(self.length, self.length + count), self.length + count
        codes = torch.tensor([self.code] + [NO_CODE] * (count - 1), dtype=torch.int32)
        return blocks_of(self.request), rows.start, (codes, self.states[rows]), self.positions[:, rows]

    def step(self, runner, count=1):
        (output,) = runner.run([Run(*self.place(count))])
        self.code, self.logits = self.sampler(output.logits), output.logits
        return self.code

    def steps_run(self):
        sampler = self.sampler
        return StepsRun(*self.place(4), sampler.penalties, sampler.next_draws(4), sampler.temperature)


def assert_steps_equal_single_calls(runner, single):
    """Three voices and an idle row, twice, and then a single step on the cache that those calls wrote."""
    temperatures = {2: 0.9, 0: 0, 3: 1.7}
    ours, theirs = ([Voice(each, *pair) for pair in temperatures.items()] for each in (runner, single))
    for _ in range(2):
        outputs = runner.run([voice.steps_run() for voice in ours])
        for voice, expected, output in zip(ours, theirs, outputs, strict=True):
            assert output.codes == [expected.step(single) for _ in range(4)]
            assert relative_error(output.logits, expected.logits) < TOLERANCE
            voice.sampler.accept(output.codes)
            voice.code = output.codes[-1]
    for voice, expected in zip(ours, theirs, strict=True):
        assert voice.step(runner) == expected.step(single)
        assert relative_error(voice.logits, expected.logits) < TOLERANCE
