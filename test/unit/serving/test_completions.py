"""`/v1/completions` through the official client, against transformers."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import torch

from support.batches import line, results, run
from support.builds import CONTEXT, SMALL
from support.scoring import TOLERANCE, logprobs_after
from support.serving import MODEL, running_server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for this route

TEXT = "<|im_start|>user\nHow much is 运费 🚚?<|im_end|>\n"
ECHO = {"model": MODEL, "echo": True, "max_tokens": 1}


def random_ids(count, seed):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def assert_echo_is_transformers(choice, reference, ids, alternatives):
    expected, lists = logprobs_after(reference, ids), choice.logprobs
    following = [*ids[1:], int(expected[-1].argmax())]
    assert lists.token_logprobs[0] is None and lists.top_logprobs[0] is None
    assert np.allclose(lists.token_logprobs[1:], expected[range(len(ids)), following], atol=TOLERANCE, rtol=0)
    best = [sorted(each.values(), reverse=True)[:alternatives] for each in lists.top_logprobs[1:]]
    assert np.allclose(best, expected.topk(alternatives).values, atol=TOLERANCE, rtol=0)
    for token, logprob, top in list(zip(lists.tokens, lists.token_logprobs, lists.top_logprobs, strict=True))[
        1:
    ]:
        assert top[token] == logprob


@pytest.mark.parametrize("length", [1, 2, 5, 64, 65, 129, 300, CONTEXT - 1])
def test_an_echo_equals_transformers_across_chunks(client, reference, length):
    ids = random_ids(length, seed=length)
    (choice,) = client.completions.create(prompt=ids, logprobs=1, **ECHO).choices
    assert_echo_is_transformers(choice, reference, ids, 1)


@pytest.mark.parametrize("alternatives", [0, 2])
@pytest.mark.parametrize(("shared", "cached"), [(128, 0), (129, 128), (256, 128), (257, 256), (300, 256)])
def test_an_echo_equals_transformers_after_a_cache_hit(client, reference, shared, cached, alternatives):
    """A block's last row scores the token after the block, so that token must be shared too."""
    first = random_ids(300, seed=1000 * alternatives + shared)
    second = [*first[:shared], 256, *random_ids(9, seed=0)]
    client.completions.create(prompt=first, logprobs=alternatives, **ECHO)
    answer = client.completions.create(prompt=second, logprobs=alternatives, **ECHO)
    assert answer.usage.prompt_tokens_details.cached_tokens == cached
    assert_echo_is_transformers(answer.choices[0], reference, second, alternatives)


@pytest.mark.parametrize("earlier", [{"logprobs": None}, {"logprobs": 1}, {"logprobs": 3, "user": "another"}])
def test_rows_are_run_again_where_their_scores_are_not_the_requests(client, reference, earlier):
    ids = random_ids(200, seed=len(str(earlier)))
    client.completions.create(prompt=ids, **earlier, **ECHO)
    answer = client.completions.create(prompt=ids, logprobs=3, **ECHO)
    assert answer.usage.prompt_tokens_details.cached_tokens == 0
    assert_echo_is_transformers(answer.choices[0], reference, ids, 3)


def test_scores_that_outlive_their_rows_are_not_used_twice(client, reference):
    ids = random_ids(300, seed=7)
    client.completions.create(prompt=ids, logprobs=1, **ECHO)
    client.completions.create(
        prompt=[random_ids(1000, seed) for seed in range(20, 30)], model=MODEL, max_tokens=1
    )
    answer = client.completions.create(prompt=ids, logprobs=1, **ECHO)
    assert answer.usage.prompt_tokens_details.cached_tokens == 0
    assert_echo_is_transformers(answer.choices[0], reference, ids, 1)


def test_a_bfloat16_build_without_the_optional_graphs_scores_a_prompt_that_it_has_answered(build, standin):
    """Such a build remembers where a prompt's last call began, which is past the rows that need scores."""
    buckets = SMALL["buckets"] | {"thinker_scores": []}
    folder, ids = (
        build(standin, dtype="bfloat16", components=["thinker"], buckets=buckets),
        random_ids(140, 0),
    )
    with running_server(folder) as server, server.client() as client:
        client.completions.create(prompt=ids, **ECHO)
        first, second = (client.completions.create(prompt=ids, logprobs=1, **ECHO).choices for _ in range(2))
    assert len(first[0].logprobs.tokens) == 141 and first == second


def test_one_row_of_logits_crosses_to_the_host(client, server):
    thinker, widths = server.service.omni.engine.model.runner("thinker"), []
    unpack, vocabulary = thinker.unpack, thinker.config.vocab_size

    def watched(runs, outputs):
        widths.extend(each.shape[-1] for each in outputs for _ in each)
        return unpack(runs, outputs)

    with patch.object(thinker, "unpack", watched):
        client.completions.create(prompt=random_ids(640, seed=9), logprobs=20, **ECHO)
    assert widths.count(vocabulary) == 1


def test_a_text_is_continued_as_it_is_with_its_markers_as_tokens(client, reference):
    tokenizer = reference.processor.tokenizer
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    new = reference.model.generate(input_ids=ids, return_audio=False, thinker_max_new_tokens=6)[
        0, ids.shape[1] :
    ]
    expected = tokenizer.decode(new, skip_special_tokens=True)
    for prompt in (TEXT, ids[0].tolist()):
        answer = client.completions.create(model=MODEL, prompt=prompt, max_tokens=6)
        (choice,) = answer.choices
        assert (choice.text, choice.logprobs, choice.finish_reason) == (expected, None, "length")
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (ids.shape[1], 6)
        echoed = client.completions.create(model=MODEL, prompt=prompt, max_tokens=6, echo=True)
        assert echoed.choices[0].text == TEXT + expected


def test_tokens_spell_the_text_and_offsets_point_into_it(client):
    answer = client.completions.create(prompt=TEXT, logprobs=0, **ECHO | {"max_tokens": 0})
    (choice,) = answer.choices
    assert (choice.text, answer.usage.completion_tokens) == (TEXT, 0)
    data = b""
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert offset == len(data.decode(errors="ignore"))
        data += bytes.fromhex(token[6:].replace("\\x", "")) if token.startswith("bytes:") else token.encode()
    assert data == TEXT.encode()


def test_a_prompt_that_fills_the_context_can_be_scored(client):
    answer = client.completions.create(prompt=random_ids(CONTEXT, 3), logprobs=0, **ECHO | {"max_tokens": 0})
    assert len(answer.choices[0].logprobs.token_logprobs) == CONTEXT


def test_the_end_token_is_listed(client, reference):
    """lm-eval drops the last entry, which would otherwise be the prompt's last token."""
    end = reference.processor.tokenizer.convert_tokens_to_ids("<|im_end|>")
    (choice,) = client.completions.create(prompt="Hi", logprobs=1, logit_bias={end: 100}, **ECHO).choices
    assert (choice.text, choice.finish_reason) == ("Hi", "stop")
    assert "".join(choice.logprobs.tokens) == "Hi<|im_end|>"


@pytest.mark.parametrize(
    "prompts", [["Hi", TEXT, "Hi"], [random_ids(3 + 20 * seed, seed) for seed in range(9)]]
)
def test_several_prompts_whole_and_streamed_are_each_one_alone(client, prompts):
    asked = ECHO | {"max_tokens": 5, "logprobs": 1}
    alone = [client.completions.create(prompt=each, **asked) for each in prompts]
    whole = client.completions.create(prompt=prompts, **asked)
    *chunks, last = client.completions.create(
        prompt=prompts, stream=True, stream_options={"include_usage": True}, **asked
    )
    assert (
        whole.usage.total_tokens == last.usage.total_tokens == sum(each.usage.total_tokens for each in alone)
    )
    for index, (choice, (expected,)) in enumerate(
        zip(whole.choices, (each.choices for each in alone), strict=True)
    ):
        *pieces, ending = [each.choices[0] for each in chunks if each.choices[0].index == index]
        assert (choice.index, choice.text, choice.logprobs.tokens) == (
            index,
            expected.text,
            expected.logprobs.tokens,
        )
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(
            expected.logprobs.token_logprobs[1:], abs=TOLERANCE
        )
        assert "".join(each.text for each in pieces) == expected.text and ending.finish_reason == "length"
        assert [at for each in pieces for at in each.logprobs.text_offset] == expected.logprobs.text_offset


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": ["Hi", []]}, "prompt[1]: The prompt is empty"),
        ({"prompt": ["Hi", 3]}, "must be a string"),
        ({"prompt": [1, "Hi"]}, "token ids go from 0"),
        ({"prompt": [1, -1]}, "token ids go from 0"),
        ({"prompt": [1, 10**9]}, "token ids go from 0"),
        ({"prompt": [1, True]}, "token ids go from 0"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"prompt": [1] * CONTEXT}, "max_model_len is 1,024"),
        ({"prompt": "a " * 10**6}, "far more tokens"),
        ({"max_tokens": CONTEXT}, "lower max_tokens"),
        ({"prompt": ["Hi"] * 1025}, "limit is 1,024"),
        ({"prompt": ["Hi"] * 200, "logprobs": 20}, "log probabilities"),
        ({"logprobs": 21}, "logprobs"),
        ({"max_tokens": 0}, "nothing to return"),
        ({"logit_bias": {"999999": 1}}, "ids end at"),
        ({"suffix": "end"}, "suffix"),
        ({"n": 2}, "'n'"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "/v1/chat/completions"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_body_is_refused(http, body, cause):
    response = http.post("/v1/completions", content=json.dumps({"prompt": "Hi"} | body))
    assert response.status_code == 400 and cause in response.json()["error"]["message"], response.text


def test_a_batch_line_is_answered_as_the_route_answers(client, compiled, tmp_path, capsys):
    asked = {"prompt": "Hello there", "echo": True, "logprobs": 1, "max_tokens": 0}
    (tmp_path / "in").write_bytes(line("a", "/v1/completions", **asked))
    assert run(compiled, tmp_path) == 0
    (result,) = results(tmp_path)
    expected = client.completions.create(model=MODEL, **asked).model_dump()["choices"]
    assert result["response"]["body"]["choices"] == expected
    assert "1 succeeded, 0 of them cut short" in capsys.readouterr().err
