"""Log probabilities to compare ours with: transformers', and those of the plain graphs."""

import numpy as np
import torch

from qwen25_omni_neuron.components.decoder.runner import Run
from qwen25_omni_neuron.components.thinker.runner import ScoresRun
from support.measures import relative_error
from support.runners import blocks_of

TOLERANCE = 1e-4  # of a log probability, in float32


def logprobs_after(reference, token_ids):
    """[tokens, vocabulary]: the log probabilities of what follows each token of a text."""
    return reference.model.thinker(input_ids=torch.tensor([token_ids])).logits[0].log_softmax(-1)


def choice_logprob(reference, messages, choice, use_audio_in_video=False):
    """Makes `generate` write the choice, and adds up its unprocessed log probabilities."""
    inputs = reference.inputs(messages, use_audio_in_video)
    ids, start = reference.processor.tokenizer(choice).input_ids, inputs["input_ids"].shape[1]
    output = reference.model.thinker.generate(
        **inputs,
        use_audio_in_video=use_audio_in_video,
        max_new_tokens=len(ids),
        prefix_allowed_tokens_fn=lambda _, so_far: [ids[len(so_far) - start]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return sum(float(row[0].log_softmax(-1)[token]) for row, token in zip(output.logits, ids, strict=True))


def assert_scores_equal_single_calls(runner, plain):
    """Two chunks, of which the second is short and crosses into another block, and then a decode step."""
    ids = torch.randint(runner.config.vocab_size, (137,), generator=torch.Generator().manual_seed(0))

    def place(start, end):
        return blocks_of(1), start, (runner.embed(ids[start:end]),), torch.arange(start, end).expand(3, -1)

    for each in (runner, plain):
        for start in range(0, 108, 12):
            each.run([Run(*place(start, start + 12))])
    logits = torch.stack([plain.run([Run(*place(at, at + 1))])[0].logits for at in range(108, 136)])
    runs = [
        ScoresRun(*place(start, end), next_ids=ids[start + 1 : end + 1], alternatives=20)
        for start, end in ((108, 124), (124, 135))
    ]
    first, second = (runner.run([run])[0] for run in runs)
    scores, expected = np.concatenate([first.scores, second.scores]), logits[:-1].log_softmax(-1)
    assert np.allclose(scores["logprob"], expected[range(27), ids[109:136]], atol=TOLERANCE, rtol=0)
    assert np.allclose(scores["top_logprobs"], expected.topk(20).values, atol=TOLERANCE, rtol=0)
    named = expected.gather(1, torch.from_numpy(scores["top_ids"].copy()))
    assert np.allclose(scores["top_logprobs"], named, atol=TOLERANCE, rtol=0)
    assert relative_error(second.logits, logits[-2]) < 2e-5
    assert relative_error(runner.run([Run(*place(135, 136))])[0].logits, logits[-1]) < 2e-5
