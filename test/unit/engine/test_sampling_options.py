"""Penalties, biases, min-p and log probabilities."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron import InputError, TextDelta
from qwen25_omni_neuron.engine.sampling.choice import likeliest
from qwen25_omni_neuron.engine.sampling.logprobs import logprob_of
from qwen25_omni_neuron.engine.sampling.sampler import Sampler
from support.builds import user

SIZE = 40
SEEDS = st.integers(0, 1000)


def logits_of(seed, size=SIZE):
    return 2 * torch.randn(size, generator=torch.Generator().manual_seed(seed))


def sampler(**options):
    greedy = {"temperature": 0, "top_k": 0, "top_p": 1, "repetition_penalty": 1, "history": [0, 1]}
    return Sampler(torch.Generator(), SIZE, **greedy | options)


@given(
    seed=SEEDS,
    temperature=st.sampled_from([0.3, 1.0, 5.0]),
    top_k=st.integers(1, SIZE),
    top_p=st.sampled_from([0.3011, 0.9013, 1.0]),
    min_p=st.sampled_from([1e-9, 0.05, 0.4, 1.0]),
    bias=st.dictionaries(st.integers(1, SIZE - 1), st.floats(-5, 5), min_size=1),
    barred=st.sets(st.integers(0, SIZE - 1), max_size=SIZE - 1),
)
def test_min_p_a_bias_and_a_mask_give_the_chances_of_transformers(
    seed, temperature, top_k, top_p, min_p, bias, barred
):
    processors = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor({(token,): value for token, value in bias.items()}),
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.SuppressTokensLogitsProcessor(list(barred)),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    logits, allowed = logits_of(seed), ~np.isin(np.arange(SIZE), list(barred))
    chances = processors(torch.tensor([[0, 1]]), logits[None].clone())[0].double().softmax(0).numpy()
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    ends = chances.cumsum()
    for token in np.flatnonzero(chances > 1e-4):
        for draw in (ends[token] - chances[token] + 1e-5, ends[token] - 1e-5):
            with mock.patch.object(Sampler, "_draw", side_effect=[draw]):
                assert sampler(**options, logit_bias=bias, repetition_penalty=1.3)(logits, allowed) == token


@given(seed=SEEDS, presence=st.sampled_from([-0.5, 0, 2]), frequency=st.sampled_from([-0.25, 0, 0.75]))
def test_penalties_follow_openais_formula_and_leave_the_prompt_out(seed, presence, frequency):
    logits, uses = logits_of(seed), Counter()
    sample = sampler(presence_penalty=presence, frequency_penalty=frequency, history=range(SIZE // 2))
    for _ in range(12):
        scores = [logits[each] - uses[each] * frequency - (uses[each] > 0) * presence for each in range(SIZE)]
        token = sample(logits)
        assert token == np.argmax(scores)
        uses[token] += 1


@given(seed=SEEDS, size=st.sampled_from([3, 500, 20_000]), count=st.integers(0, 20), ties=st.booleans())
def test_the_likeliest_are_those_of_a_full_sort(seed, size, count, ties):
    scores = (logits_of(seed, size).round() if ties else logits_of(seed, size)).numpy()
    assert likeliest(scores, count) == np.argsort(-scores, kind="stable")[:count].tolist()


def test_logprobs_are_those_of_transformers_whatever_the_options(omni, reference):
    options = {"max_new_tokens": 8, "temperature": 2, "seed": 1, "frequency_penalty": 1}
    *pieces, reply = omni.stream(user("Hi"), logprobs=True, top_logprobs=3, ignore_eos=True, **options)
    prompt = omni.engine.model.prompts.build(user("Hi")).token_ids
    with torch.no_grad():
        logits = reference.model.thinker(torch.cat([prompt, torch.tensor(reply.token_ids)])[None]).logits
    rows = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    for token, given_back, row in zip(reply.token_ids, reply.logprobs, rows, strict=True):
        assert (given_back.token_id, given_back.logprob) == (
            token,
            pytest.approx(float(row[token]), abs=1e-4),
        )
        assert [each.token_id for each in given_back.top_logprobs] == row.topk(3).indices.tolist()
    assert [each for piece in pieces for each in piece.logprobs] == reply.logprobs
    assert omni.generate(user("Hi"), **options).logprobs is None


def test_the_bytes_of_the_tokens_spell_the_text(omni):
    tokenizer, text = omni.engine.model.prompts.tokenizer, "You are 鸭 🦆\n<|im_end|>"
    logits = np.zeros(len(tokenizer), np.float32)
    tokens = [logprob_of(each, logits, 0, tokenizer.backend_tokenizer) for each in tokenizer.encode(text)]
    assert bytes(byte for each in tokens for byte in each.bytes).decode() == text


def test_ignore_eos_goes_on_past_the_end_token(omni):
    end = omni.engine.model.prompts.tokenizer.eos_token_id
    options = {"logit_bias": {str(end): 100}, "max_new_tokens": 3, "logprobs": True}
    stopped = omni.generate(user("Hi"), **options)
    assert (stopped.token_ids, stopped.finish_reason, stopped.logprobs) == ([end], "stop", [])
    piece, reply = omni.stream(user("Hi"), ignore_eos=True, **options)
    assert (reply.token_ids, reply.finish_reason) == ([end] * 3, "length")
    assert piece == TextDelta("", tuple(reply.logprobs))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"logit_bias": {10**6: 1}}, "ids end at"),
        ({"logit_bias": {"duck": 1}}, "must be token ids"),
        ({"logit_bias": {1: 101}}, "from -100 to 100"),
        ({"logit_bias": dict.fromkeys(range(4097), 0)}, "up to 4,096"),
        ({"top_logprobs": 2}, "needs logprobs"),
    ],
)
def test_a_bad_value_is_refused_by_name(omni, options, problem):
    with pytest.raises(InputError, match=problem) as caught:
        omni.generate(user("Hi"), **options)
    assert caught.value.option in options
