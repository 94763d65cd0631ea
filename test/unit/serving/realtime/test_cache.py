"""What sessions share in the cache, and what the metrics say of it."""

import httpx
from prometheus_client.parser import text_string_to_metric_families

from support.realtime import PUSH_TO_TALK, realtime_call

SESSION = {"output_modalities": ["text"], "audio": PUSH_TO_TALK, "instructions": "~" * 150}


def first_turn(server, **session):
    with realtime_call(server, **SESSION, **session) as call:
        call.write("My PIN is 4821. " + "^" * 200)
        usage = call.respond(max_output_tokens=1)[-1]["response"]["usage"]
    return usage["input_token_details"]["cached_tokens"]


def test_sessions_share_their_instructions_and_no_more(server):
    assert [first_turn(server), first_turn(server), first_turn(server, cache_salt="other")] == [0, 128, 0]
    families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
    shown = {
        (each.name.removeprefix("qwen25_omni_"), *each.labels.values()): each.value
        for family in families
        for each in family.samples
    }
    assert shown["cached_token_share",] == shown["cached_tokens_total",] / shown["tokens_total", "prompt"] > 0
    room = [shown["kv_cache_tokens", "thinker", state] for state in ("in_use", "cached", "empty")]
    assert room[1] >= 8 * 128 and sum(room) == 8192 + 4 * 128
