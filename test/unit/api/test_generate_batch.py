"""`Omni.generate_batch`."""

import pytest

from qwen25_omni_neuron import EngineError, InputError, Omni
from support.builds import user
from support.media import picture
from support.spying import graph_calls, is_idle, wait_until


def test_each_conversation_gets_its_own_reply_or_error_in_order(omni):
    conversations = [user("x" * length) for length in range(200, 0, -20)]
    conversations[3:3] = [user({"image": "no-such-file.png"}), user({"image": picture()}), user("x" * 2000)]
    results = omni.generate_batch(iter(conversations), max_new_tokens=4)
    errors = {index: each.code for index, each in enumerate(results) if isinstance(each, InputError)}
    assert errors == {3: "media_not_found", 5: "context_length_exceeded"}
    for index, (messages, reply) in enumerate(zip(conversations, results, strict=True)):
        assert index in errors or reply.token_ids == omni.generate(messages, max_new_tokens=4).token_ids


def test_the_slots_stay_full_and_progress_is_shown(compiled, capsys):
    def once_the_first_are_queued(*_):
        wait_until(lambda: calls or omni.engine.health().waiting + omni.engine.health().running == 8)

    with Omni.load(compiled) as omni, graph_calls(omni, "thinker", before=once_the_first_are_queued) as calls:
        omni.generate_batch([user(str(each)) for each in range(8)], max_new_tokens=41)
    assert sum(bucket.startswith("decode") for _, bucket in calls) < 2 * 40 + 20  # alone, 8 * 40
    assert "Answering (8 conversations)" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"voice": "Nobody"}, {"top_p": 2}])
def test_a_bad_option_is_raised_once(omni, options):
    with pytest.raises(InputError):
        omni.generate_batch([user("Hi")], **options)


def test_a_failure_of_the_engine_is_raised_and_stops_the_rest(omni):
    def fail_once(*_):
        if not failed:
            failed.append(True)
            raise RuntimeError("planted")

    failed = []
    with graph_calls(omni, "thinker", before=fail_once) as calls:
        with pytest.raises(EngineError, match="planted"):
            omni.generate_batch([user(str(each)) for each in range(20)], max_new_tokens=900)
        wait_until(lambda: is_idle(omni))
    assert len(calls) < 800
    assert omni.generate_batch([]) == []


@pytest.mark.parametrize("mistake", [user("Hello"), "Hello"])
def test_one_conversation_is_not_taken_for_a_batch(omni, mistake):
    with pytest.raises(InputError, match="a list of conversations"):
        omni.generate_batch(mistake)
