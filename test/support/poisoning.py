"""Fills a Thinker's cache with NaN, to show that no other request reads it."""

import torch

from qwen25_omni_neuron.components.decoder.runner import Run


def assert_nan_stays_with_its_request(runner):
    """Through a block's stale rows, the spare block, and a batch that the two share."""

    def run(block, start, tokens, factor=1):
        positions = torch.arange(start, start + tokens).expand(3, -1)
        return Run([block], start, (runner.embed(range(start, start + tokens)) * factor,), positions)

    def logits(*beside):
        outputs = [*runner.run([run(1, 0, 5)]), *runner.run([run(1, 5, 3)])]
        return torch.stack([each.logits for each in (*outputs, runner.run([run(1, 8, 1), *beside])[0])])

    expected = logits(run(2, 0, 1))
    for start in (0, 12):  # with padding, whose NaN goes to the spare block
        (spoiled,) = runner.run([run(1, start, 12, torch.inf)])
        assert spoiled.logits.isnan().all()
    assert torch.equal(logits(run(2, 0, 1, torch.inf)), expected)
