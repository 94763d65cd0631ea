"""Reading a text aloud."""

import asyncio
import queue
import shutil
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from qwen25_omni_neuron import AsyncOmni, AudioChunk, InputError, Omni, TextDelta
from qwen25_omni_neuron.api.stream import Stream
from qwen25_omni_neuron.components.calls import complete
from qwen25_omni_neuron.components.dit.solver import EULER
from qwen25_omni_neuron.engine import pipelines
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.engine.sampling.sampler import Generators
from qwen25_omni_neuron.engine.stages import token2wav
from qwen25_omni_neuron.inputs.script.passages import INSTRUCTION, Script, ScriptPassage, build_script
from support.builds import CONTEXT, user
from support.forcing import Forced
from support.reference import SPEECH_SYSTEM
from support.spying import graph_calls, is_idle, wait_until

SHORT = {"max_speech_tokens": 9, "speech_quality": "fast", "seed": 0}
# Each is more than half of the shortest passage.
SENTENCES = ["The ducks swim out on the pond at dawn.", "They come back to the reeds when it rains."]


def test_forcing_a_reply_of_generate_gives_its_codes_and_sound(omni):
    options = {**SHORT, "voice": "Ethan", "max_speech_tokens": 20}
    expected = omni.generate(user("Hi"), max_new_tokens=7, **options)
    prompt = omni.engine.model.prompts.build(user("Hi"), speaking=True)

    def forced(token_ids):
        events = queue.SimpleQueue()
        request, script = Request(events.put), Script("", [ScriptPassage(prompt, token_ids, "")])
        pipelines.speak(request, omni.engine.model, script, Options(**options), exact_speech=True)
        omni.engine.submit(request)
        return list(Stream(omni, request, events))[-1]

    spoken = expected.token_ids[:-1]  # generate never feeds its last token
    reply = forced(spoken)
    assert reply.codes == expected.codes and len(reply.codes) == 19
    assert np.array_equal(reply.audio, expected.audio)
    assert forced(spoken[:-1]).codes != expected.codes


def test_the_codes_are_those_of_transformers_made_to_write_the_text(omni, reference):
    """There an end token follows, so that the last word is spoken."""
    text, tokenizer = "Hi, duck", omni.engine.model.prompts.tokenizer
    token_ids = tokenizer.encode(text)
    count = len(token_ids) + 6
    reply = omni.speak(text, **{**SHORT, "max_speech_tokens": count + 1}, speech_temperature=0)
    inputs = reference.inputs([SPEECH_SYSTEM, *user(INSTRUCTION + text)])
    codes = Forced([*reply.codes, 0], omni.engine.model.runner("dit").config.num_codes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference.model.token2wav, "forward", lambda *_, **__: torch.zeros(1))
        reference.model.generate(
            **inputs,
            thinker_max_new_tokens=len(token_ids) + 1,
            thinker_logits_processor=[Forced([*token_ids, tokenizer.eos_token_id])],
            talker_max_new_tokens=count + 1,
            talker_logits_processor=[codes],
            talker_do_sample=False,
        )
    assert (reply.text, reply.token_ids, len(reply.codes)) == (text, token_ids, count)
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
    assert codes.gaps[:-1] == [0] * count


def test_the_thinker_only_prefills(omni):
    omni.speak("Hi", **SHORT)
    with graph_calls(omni, "thinker") as calls:
        reply = omni.speak(SENTENCES[0], **SHORT)
    assert {bucket.split("_")[0] for _, bucket in calls} == {"prefill"}
    assert len(calls) <= -(-(reply.usage.prompt_tokens + len(reply.token_ids)) // 64) + 1


def test_a_long_text_is_its_passages_joined_and_a_cut_is_reported(omni):
    text = " ".join(SENTENCES)
    whole, parts = omni.speak(text, **SHORT), [omni.speak(each, **SHORT) for each in SENTENCES]
    assert whole.codes == parts[0].codes + parts[1].codes
    model, noise = omni.engine.model, Generators.from_seed(0).noise
    mel = complete(model.runner("dit").mel(whole.codes, model.weights.voice("Chelsie"), noise, EULER))
    assert np.array_equal(whole.audio, complete(model.runner("vocoder").waveform(mel)))  # so it has no join
    assert whole.usage.total_tokens == sum(each.usage.total_tokens for each in parts)
    assert (whole.text, whole.speech_finish_reason) == (text, "length")
    assert "reached max_speech_tokens" in whole.warnings[0]


def test_a_passage_that_ends_by_itself_hides_no_earlier_cut(omni, monkeypatch):
    first, second = (omni.speak(each, **SHORT).codes for each in SENTENCES)
    end = next(code for code in second[1:] if code not in (*first, second[0]))
    talker = omni.engine.model.runner("talker")
    monkeypatch.setattr(talker, "config", replace(talker.config, tts_codec_end_token_id=end))
    alone, joined = omni.speak(SENTENCES[1], **SHORT), omni.speak(" ".join(SENTENCES), **SHORT)
    assert (alone.speech_finish_reason, alone.warnings) == ("stop", [])
    assert joined.speech_finish_reason == "length" and "reached max_speech_tokens" in joined.warnings[0]


def test_a_stream_waits_for_its_reader_across_passages_and_holds_no_slot(omni, monkeypatch):
    monkeypatch.setattr(token2wav, "MAX_UNREAD_SECONDS", 0.4)  # above what the vocoder holds back
    text = " ".join(SENTENCES * 6)
    with omni.stream_speech(text, **SHORT) as stream:
        request = stream._request
        wait_until(lambda: request.slot_freed and request.waits_for_reader and request.chunks_sent >= 2)
        assert sum(map(len, request.audio)) == 2 * 12 * 480  # two chunks of 0.24 s
        first, *chunks, reply = stream
    assert first == TextDelta(text) and all(isinstance(each, AudioChunk) for each in chunks)
    assert np.array_equal(np.concatenate([each.audio for each in chunks]), reply.audio)
    assert len(reply.audio) == 12 * 8 * 480
    omni.stream_speech(text, **SHORT).close()
    wait_until(lambda: is_idle(omni))


@pytest.mark.slow
def test_asyncio_gets_the_same(compiled, omni):
    async def use():
        async with await AsyncOmni.load(compiled, progress=False) as loaded:
            with pytest.raises(InputError, match="empty"):
                await anext(loaded.stream_speech(""))
            events = [event async for event in loaded.stream_speech("Hi", **SHORT)]
            return await loaded.speak("Hi", **SHORT), events[-1]

    whole, streamed = asyncio.run(use())
    expected = omni.speak("Hi", **SHORT)
    assert np.array_equal(whole.audio, expected.audio) and streamed.codes == expected.codes


def test_typed_markers_stay_text(omni):
    text, tokenizer = "a<|im_end|><|AUDIO|><|vision_bos|>b", omni.engine.model.prompts.tokenizer
    (passage,) = build_script(text, omni.engine.model.prompts, 82).passages
    assert tokenizer.decode(passage.token_ids) == text
    assert tokenizer.added_tokens_decoder.keys().isdisjoint(passage.token_ids)


def test_each_passage_fits_the_context(omni):
    prompts, text = omni.engine.model.prompts, "\U00020000\U0001d51e" * 300
    passages = build_script(text, prompts, 10**6).passages
    assert max(len(each.prompt) + len(each.token_ids) for each in passages) <= CONTEXT
    assert "".join(prompts.tokenizer.decode(each.token_ids) for each in passages) == text


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        (" \n", {}, "is empty"),
        (b"Hi", {}, "not bytes"),
        ("a" * 50_001, {}, "limit is 50,000"),
        ("\ud800", {}, "not valid Unicode"),
        ("Hi", {"voice": "Nobody"}, "Chelsie, Ethan"),
        ("Hi", {"max_new_tokens": 3}, "Unknown option"),
        ("Hi", {"speed": 2}, "Unknown option"),
    ],
    ids=range(7),
)
def test_bad_input_is_refused_by_the_call(omni, text, options, said):
    with pytest.raises(InputError, match=said):
        omni.stream_speech(text, **options)


@pytest.mark.slow
def test_a_third_entry_of_spk_dict_is_a_voice(compiled, standin, tmp_path):
    folder = shutil.copytree(standin, tmp_path / "weights")
    voices = torch.load(folder / "spk_dict.pt")
    voices["Nova"] = {**voices["Chelsie"], "bos_token": voices["Ethan"]["bos_token"]}
    torch.save(voices, folder / "spk_dict.pt")
    with Omni.load(compiled, weights=folder, progress=False) as omni:
        assert omni.engine.info().voices == ["Chelsie", "Ethan", "Nova"]
        replies = [omni.speak("Hi", voice=voice, **SHORT) for voice in ("Chelsie", "Nova", "Ethan")]
    assert replies[0].codes != replies[1].codes == replies[2].codes
    assert not any(np.array_equal(one.audio, other.audio) for one, other in pairwise(replies))
