"""`AsyncOmni`: the replies of `Omni`, for coroutines."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qwen25_omni_neuron import AsyncOmni, AudioChunk, EngineError, InputError, TextDelta
from qwen25_omni_neuron.engine.stages import token2wav
from support.builds import user
from support.media import picture
from support.spying import graph_calls, is_idle, wait_until

HELLO = user("Hello")
SPEECH = {"voice": "Ethan", "seed": 1, "max_new_tokens": 5, "max_speech_tokens": 40, "speech_quality": "fast"}
ENDLESS = {"voice": "Ethan", "max_new_tokens": 900, "speech_quality": "fast"}


@pytest.fixture(scope="module")
def loaded(compiled):
    """Each test then uses it from another event loop."""
    model = asyncio.run(AsyncOmni.load(compiled, preload=True, progress=False))
    yield model
    asyncio.run(model.close())


def test_its_results_are_those_of_omni(compiled, omni):
    image = {"type": "image", "image": picture()}
    messages = user(image, "What is this?")

    async def use():
        async with await AsyncOmni.load(compiled, progress=False) as model:
            events = [event async for event in model.stream(messages, **SPEECH)]
            results = await asyncio.gather(
                model.generate(messages, **SPEECH), model.count(messages), model.encode(image)
            )
        with pytest.raises(EngineError, match="closed"):
            await model.generate(HELLO)
        return events, *results

    (*pieces, streamed), whole, count, embedding = asyncio.run(use())
    expected = omni.generate(messages, **SPEECH)
    assert (
        (whole.token_ids, whole.codes)
        == (streamed.token_ids, streamed.codes)
        == (expected.token_ids, expected.codes)
    )
    assert np.array_equal(whole.audio, expected.audio)
    assert "".join(each.text for each in pieces if isinstance(each, TextDelta)) == expected.text
    assert np.array_equal(
        np.concatenate([e.audio for e in pieces if isinstance(e, AudioChunk)]), streamed.audio
    )
    assert count == omni.count(messages)
    assert embedding.tensors["vision"].equal(omni.encode(image).tensors["vision"])


def test_bad_input_is_an_input_error(loaded):
    with pytest.raises(InputError, match="top_p"):
        loaded.stream(HELLO, top_p=2)
    with pytest.raises(InputError, match="no-such-file"):
        asyncio.run(loaded.generate(user({"image": "no-such-file.png"})))


@pytest.mark.parametrize("how", ["cancel in generate", "cancel between reads", "break", "async with"])
def test_leaving_stops_the_work(loaded, how):
    kept = []

    async def read(begun):
        if how == "cancel in generate":
            await loaded.generate(HELLO, **ENDLESS)
        elif how == "break":
            async for _ in loaded.stream(HELLO, **ENDLESS):
                break
        elif how == "async with":
            async with loaded.stream(HELLO, **ENDLESS) as stream:
                kept.append(stream)
                await anext(stream)
        else:
            kept.append(loaded.stream(HELLO, **ENDLESS))
            async for _ in kept[0]:
                begun.set()
                await asyncio.sleep(3600)

    async def scenario(calls):
        task = asyncio.create_task(read(begun := asyncio.Event()))
        if how.startswith("cancel"):
            await (begun.wait() if "reads" in how else asyncio.to_thread(wait_until, lambda: calls))
            task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.exception() is None
        await asyncio.to_thread(wait_until, lambda: is_idle(loaded))

    with graph_calls(loaded, "thinker") as calls:
        asyncio.run(scenario(calls))
    assert len(calls) < 800


def test_sixty_streams_hold_no_threads(loaded):
    async def scenario():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        before = threading.active_count()
        tasks = [asyncio.create_task(loaded.generate(user(str(n)), max_new_tokens=2)) for n in range(60)]
        while (health := loaded.engine.health()).running + health.waiting < 60:
            await asyncio.sleep(0.01)
        added = threading.active_count() - before
        released.set()
        return added, await asyncio.gather(*tasks)

    released = threading.Event()
    with graph_calls(loaded, "thinker", before=lambda *_: released.wait(120)):
        added, replies = asyncio.run(asyncio.wait_for(scenario(), 100))
    assert added <= 1
    assert [len(reply.token_ids) for reply in replies] == [2] * 60


def test_a_voice_beyond_the_limit_waits_and_lets_text_pass(loaded, monkeypatch):
    monkeypatch.setattr(loaded.engine, "max_voices", 1)

    async def scenario():
        # Speech that is returned whole never waits for its reader, so it keeps its place.
        async with loaded.stream(HELLO, exact_speech=True, **ENDLESS) as first:
            await first.admitted()
            async with loaded.stream(HELLO, **SPEECH) as second:
                await loaded.generate(HELLO, max_new_tokens=1)
                assert loaded.engine.health().waiting == 1
                first.close()
                return [event async for event in second][-1]

    assert len(asyncio.run(scenario()).codes) == 39


def test_a_voice_that_waits_for_its_reader_makes_room_for_another(loaded, monkeypatch):
    monkeypatch.setattr(loaded.engine, "max_voices", 1)
    monkeypatch.setattr(token2wav, "MAX_UNREAD_SECONDS", 0.1)

    async def scenario():
        async with loaded.stream(HELLO, **SPEECH):
            return await asyncio.wait_for(loaded.generate(HELLO, **SPEECH), 100)

    assert len(asyncio.run(scenario()).codes) == 39


def test_a_stream_whose_read_timed_out_does_not_look_finished(loaded):
    async def scenario():
        stream = loaded.stream(HELLO, **ENDLESS)
        await anext(stream)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                async for _ in stream:
                    pass
        with pytest.raises(RuntimeError, match="cancelled or timed out"):
            await anext(stream)

    asyncio.run(scenario())
    wait_until(lambda: is_idle(loaded))


def test_a_turn_added_before_the_first_read_is_not_sent(loaded, omni):
    async def scenario():
        stream = loaded.stream(history := user("Hello"), max_new_tokens=1)
        history.append({"role": "assistant", "content": "..."})
        return [event async for event in stream][-1]

    assert asyncio.run(scenario()).usage.prompt_tokens == omni.count(HELLO).prompt_tokens


def test_the_constructor_points_to_load(compiled):
    with pytest.raises(TypeError, match=r"AsyncOmni.load\(folder\)"):
        AsyncOmni(compiled)
