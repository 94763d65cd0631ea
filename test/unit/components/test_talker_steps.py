"""Several codes a call: the graph's sampling against the host's, and whole replies either way."""

from dataclasses import replace
from itertools import accumulate
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qwen25_omni_neuron import EngineError, Omni
from qwen25_omni_neuron.components.decoder.runner import Run
from qwen25_omni_neuron.components.talker import sampling
from qwen25_omni_neuron.components.talker.runner import StepsRun
from support.builds import SMALL, TALKER_CONTEXT, user
from support.runners import PRIMITIVES, load_runner
from support.spying import graph_calls, wait_until
from support.talker_steps import assert_steps_equal_single_calls, code_sampler

BUCKETS = SMALL["buckets"] | {"talker_steps": [(1, 128), (1, TALKER_CONTEXT), (4, TALKER_CONTEXT)]}
SPEECH = {"voice": "Ethan", "speech_quality": "fast", "max_new_tokens": 7, "max_speech_tokens": 26, "seed": 1}


def in_graph(logits, sampler, draw=None):
    draw, temperature = torch.tensor([[[draw or sampler.next_draws(1)[0]]], [[sampler.temperature]]]).float()
    penalties, codes = torch.from_numpy(sampler.penalties), torch.arange(len(logits), dtype=torch.int32)
    return int(sampling.sample(logits[None], penalties[None], draw, temperature, codes))


@settings(max_examples=40)
@given(
    seed=st.integers(0, 1000),
    scale=st.sampled_from([0.01, 3, 30]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    temperature=st.sampled_from([0, 1e-20, 0.3, 0.9, 5]),
    size=st.sampled_from([8448, 8448, 1001, 50]),
    clustered=st.booleans(),
)
def test_the_graph_draws_what_the_host_draws(seed, scale, dtype, temperature, size, clustered):
    logits = (scale * torch.randn(size, generator=torch.Generator().manual_seed(seed))).to(dtype).float()
    logits = logits.sort().values if clustered else logits
    best = logits.topk(30).indices.tolist()
    sampler = code_sampler(seed, temperature, best[::2], best[1::7], size)
    pairs = [(in_graph(logits, sampler), sampler(logits)) for _ in range(5)]
    decided = [pair for pair in pairs if pair[0] != sampling.UNDECIDED]
    assert len(decided) >= 4 and all(ours == expected for ours, expected in decided)


def test_ties_stay_in_top_k_until_there_are_too_many_for_the_graph():
    def tied(count):
        return torch.zeros(8448).index_fill(0, 100 * torch.arange(1, count + 1), 9)

    sampler = code_sampler(0, 0.9)
    # Top-p keeps the first 51 of 63, and the draw is near their end.
    assert in_graph(tied(63), sampler, draw=0.999) == 5100
    assert in_graph(tied(65), sampler) == sampling.UNDECIDED
    assert in_graph(tied(3), code_sampler(0, 0)) == 100


def test_a_sum_on_a_boundary_is_left_to_the_host():
    def equal(count):
        return torch.full((8448,), -99.0).index_fill(0, torch.arange(1, count + 1), 0)

    sampler = code_sampler(0, 0.9)
    assert [in_graph(equal(2), sampler, draw) for draw in (0.49, 0.5, 0.51)] == [1, sampling.UNDECIDED, 2]
    assert in_graph(equal(5), sampler) == sampling.UNDECIDED  # four of them make exactly top-p


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_are_left_to_the_host(value):
    logits = torch.arange(8448.0).index_fill(0, torch.tensor([5]), value)
    assert in_graph(logits, code_sampler(0, 0.9)) == sampling.UNDECIDED


@pytest.mark.parametrize("primitives", PRIMITIVES)
def test_four_steps_in_one_call_equal_four_calls(standin, primitives):
    runner = load_runner(standin, "talker", primitives, buckets=BUCKETS)
    assert_steps_equal_single_calls(runner, load_runner(standin, "talker"))


@pytest.fixture(scope="module")
def stepping(build, standin):
    with Omni.load(build(standin, buckets=BUCKETS), progress=False) as loaded:
        yield loaded


def speak(omni, **options):
    """The codes, why they ended, and the kind of each of the Talker's calls after its prefill."""
    with graph_calls(omni, "talker") as calls:
        reply = omni.generate(user("Hi"), **SPEECH | options)
    kinds = [bucket.partition("_")[0] for _, bucket in calls]
    return (reply.codes, reply.speech_finish_reason), [kind for kind in kinds if kind != "prefill"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"speech_temperature": 0, "max_speech_tokens": 24},
        {"speech_temperature": 1e-300, "max_speech_tokens": 23, "max_new_tokens": 9},
        {"speech_temperature": 4, "max_speech_tokens": 25, "max_new_tokens": 2},
    ],
)
def test_a_seed_gives_the_same_codes_and_every_call_ends_on_a_multiple_of_four(stepping, omni, options):
    (speech, kinds), (expected, _) = speak(stepping, **options), speak(omni, **options)
    assert speech == expected
    ends = list(accumulate((4 if kind == "steps" else 1 for kind in kinds), initial=1))
    assert ends[-1] == (SPEECH | options)["max_speech_tokens"]
    assert {end % 4 for end, kind in zip(ends[1:], kinds, strict=True) if kind == "steps"} == {0}
    assert kinds.count("steps") == ends[-1] // 4 - -(-((SPEECH | options)["max_new_tokens"] - 1) // 4)


def test_voices_in_one_batch_get_their_own_codes(stepping, omni):
    def hold(*_):
        wait_until(lambda: calls or (health := stepping.engine.health()).running + health.waiting == 3)

    conversations = [user("Hi"), user("Ho"), user("Ha")]
    with graph_calls(stepping, "thinker", "talker", before=hold) as calls:
        together = [each.codes for each in stepping.generate_batch(conversations, **SPEECH)]
    assert together == [omni.generate(each, **SPEECH).codes for each in conversations]
    assert ("talker", f"steps_4x{TALKER_CONTEXT}") in calls


@pytest.mark.parametrize("count", [12, 13, 15])
def test_a_stop_code_within_a_call_ends_the_speech(stepping, omni, count):
    (codes, _), _ = speak(omni)
    assert codes[count] not in codes[:count]
    runner = stepping.engine.model.runner("talker")
    with mock.patch.object(runner, "config", replace(runner.config, tts_codec_end_token_id=codes[count])):
        assert speak(stepping)[0] == (codes[:count], "stop")


def test_single_steps_serve_past_the_longest_steps_bucket(stepping, omni):
    runner, prompt = (
        stepping.engine.model.runner("talker"),
        omni.generate(user("Hi"), **SPEECH).usage.prompt_tokens,
    )
    with mock.patch.object(runner, "takes_steps", lambda start: start + 4 <= prompt + 2 + 15):
        speech, kinds = speak(stepping)
    assert speech == speak(omni)[0]
    assert kinds[7:] == ["steps"] * 2 + ["decode"] * 10


def test_the_host_makes_each_draw_that_the_graph_leaves_to_it(stepping, omni):
    with mock.patch.object(sampling, "MARGIN", 0.01):
        speech, kinds = speak(stepping, max_speech_tokens=48)
    assert speech == speak(omni, max_speech_tokens=48)[0]
    assert "decode" in kinds[kinds.index("steps") :] and kinds.count("steps") > 3
    # Forty equal chances put a sum exactly on top-p, so the host makes every draw.
    assert speak(stepping, speech_temperature=1e300)[0] == speak(omni, speech_temperature=1e300)[0]


def test_logits_that_stop_being_finite_are_an_error(stepping):
    def spoil(_component, bucket, inputs):
        spoiled.append(bucket.startswith("steps"))
        if any(spoiled):
            inputs[1].fill_(torch.nan)

    spoiled = []
    with graph_calls(stepping, "talker", before=spoil), pytest.raises(EngineError, match="not finite"):
        stepping.generate(user("Hi"), **SPEECH)


def test_the_runner_names_its_graph_and_never_mixes_the_two_kinds(stepping):
    runner = stepping.engine.model.runner("talker")
    single, steps = Run([1], 5, (), torch.zeros(3, 1)), StepsRun([2, 3], 124, (), torch.zeros(3, 4))
    assert [
        runner.bucket(runs) for runs in ([single], [steps], [replace(steps, start=125)], [steps] * 2)
    ] == [
        "decode_1x128",
        "steps_1x128",
        f"steps_1x{TALKER_CONTEXT}",
        f"steps_4x{TALKER_CONTEXT}",
    ]
    assert runner.fits([steps] * 4) and not runner.fits([steps] * 5)
    assert not runner.fits([steps, single]) and not runner.fits([single, steps])
    assert runner.takes_steps(TALKER_CONTEXT - 4) and not runner.takes_steps(TALKER_CONTEXT - 3)
