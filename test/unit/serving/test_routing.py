"""Which replica a request is sent back to, with no Ray running."""

import asyncio
import json

import pytest

from support.builds import user

routing = pytest.importorskip("qwen25_omni_neuron.serving.replicas.routing")

SAID = [{"role": "assistant", "content": "Hello"}, *user("More")]


def digests(body, path="/v1/chat/completions"):
    return asyncio.run(routing.conversation_digests(path, json.dumps(body).encode()))


def test_a_follow_up_finds_the_latest_holder_in_its_own_scope():
    holders = routing.Holders()
    holders.note(digests({"messages": user("Hi"), "user": "ada"})[-1], "first")
    holders.note(digests({"messages": user("Hi") + SAID, "user": "ada"})[-1], "second")
    asked = [(1, "ada"), (2, "ada"), (2, "bob"), (0, "ada")]
    found = [holders.find(digests({"messages": user("Hi") + SAID * n, "user": who})[:-1]) for n, who in asked]
    assert found == ["first", "second", None, None]


def test_conversations_that_open_alike_do_not_all_go_to_one_replica():
    holders = routing.Holders()
    holders.note(digests({"input": "Hi"}, "/v1/responses")[-1], "first")
    earlier = digests({"input": [{"content": "Hi", "role": "user"}, *SAID]}, "/v1/responses")[:-1]
    assert [holders.find(earlier) for _ in range(5)] == ["first"] * 3 + [None] * 2


@pytest.mark.parametrize("body", [b"{", b"[]", b'{"messages": 3}', b"[" * 100_000, b"\xff"])
def test_a_bad_body_is_left_to_the_replica(body):
    assert asyncio.run(routing.conversation_digests("/invocations", body)) == []
