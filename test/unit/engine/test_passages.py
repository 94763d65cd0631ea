"""A reply is spoken to its end, in passages."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron import AudioChunk
from qwen25_omni_neuron.components.calls import complete
from qwen25_omni_neuron.components.dit import runner as dit_runner
from qwen25_omni_neuron.components.dit.solver import EULER
from qwen25_omni_neuron.engine.pacing.listener import SpeechProgress
from qwen25_omni_neuron.engine.stages import passages, talker
from qwen25_omni_neuron.engine.stages.passages import Passage, Passages, ReplyCutter
from qwen25_omni_neuron.inputs.script.sentences import seconds_to_say
from support.builds import user
from support.measures import snr_db
from support.shared import real_checkpoint

SPEECH = {"voice": "Ethan", "seed": 2, "max_new_tokens": 20, "speech_quality": "fast"}


def cut(tokens, decode, at_once=1):
    made = Passages(SpeechProgress())
    cutter = ReplyCutter(made, decode)
    for end in [*range(0, len(tokens), at_once), len(tokens)]:
        cutter.update(tokens, list(range(end)), is_last=end == len(tokens))
    assert made.closed and [state for each in made.items for state in each.states.items] == [
        *range(len(tokens))
    ]
    return [each.text for each in made.items]


@pytest.fixture(scope="module")
def qwen():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(real_checkpoint("7b"))


@pytest.mark.parametrize(
    "sentence",
    ["We met Prof. Lind by the bridge, e.g. Tuesday at noon. ", "港口今天很安静。", "It rained.\n\n"],
)
def test_a_long_reply_is_cut_between_sentences_and_a_short_one_nowhere(qwen, sentence):
    text = sentence * round(150 / seconds_to_say(sentence))
    texts = cut(qwen.encode(text), qwen.decode)
    assert "".join(texts) == text and len(texts) == 4
    assert all(each.strip().endswith(sentence.strip()) and seconds_to_say(each) < 50 for each in texts)
    short = sentence * int(40 / seconds_to_say(sentence))
    assert cut(qwen.encode(short), qwen.decode) == [short]


@pytest.mark.parametrize("text", ["and then more " * 300, "鬱" * 600], ids=["words", "characters"])
def test_a_reply_with_no_sentence_is_cut_before_the_talkers_cache_is_full(qwen, text):
    texts = cut(qwen.encode(text), qwen.decode)
    assert "".join(texts) == text and all(seconds_to_say(each) < 75 for each in texts)


@given(
    st.lists(st.sampled_from([" Ducks", " swim", ".", " 1234567890", "\n"]), max_size=120), st.integers(2, 50)
)
def test_the_cuts_do_not_depend_on_how_the_tokens_arrive(tokens, at_once):
    texts = cut(tokens, "".join)
    assert "".join(texts) == "".join(tokens) and cut(tokens, "".join, at_once) == texts


@pytest.mark.parametrize(
    ("codes", "spoken"), [(0, ""), (30, "ducks"), (50, "ducks swim"), (99, "ducks swim far ")]
)
def test_a_passage_that_was_cut_keeps_the_words_that_its_sound_has_room_for(codes, spoken):
    assert Passage(text="ducks swim far ", codes=codes, is_cut=True).spoken_text == spoken


@pytest.fixture
def short_passages(monkeypatch):
    """A random Talker never ends, so each passage runs away."""
    for name in ("PASSAGE_SECONDS", "WORD_CUT_SECONDS", "ANY_CUT_SECONDS"):
        monkeypatch.setattr(passages, name, 1.5)
    monkeypatch.setattr(passages, "RUNAWAY_FACTOR", 0)
    monkeypatch.setattr(passages, "RUNAWAY_SECONDS", 0.6)


def test_each_passage_is_spoken_after_the_prompt_alone_though_the_last_ran_away(
    omni, short_passages, monkeypatch
):
    runs, talk = [], talker.talk

    def again_from_the_start(request, model, prompt, held, options, generator, passage, codes, limit):
        runs.append(passage)
        return talk(request, model, prompt, 0, options, generator, passage, codes, limit)

    reply = omni.generate(user("Hi"), **SPEECH, cache_salt="one")
    monkeypatch.setattr(talker, "talk", again_from_the_start)
    monkeypatch.setattr(talker.Lease, "confirm_prompt", lambda *_: None)
    assert omni.generate(user("Hi"), **SPEECH, cache_salt="other").codes == reply.codes
    assert len(runs) > 1 and len(reply.codes) == 29 * len(runs) and len(reply.audio) == 480 * len(reply.codes)
    assert sum(len(each.states.items) for each in runs) == 19
    assert reply.speech_finish_reason == "length"
    assert f"in {len(runs)} of {len(runs)} passages the speech ran on" in reply.warnings[0]


def test_a_stream_has_the_same_codes_and_no_step_at_a_join(omni, short_passages):
    whole = omni.generate(user("Hi"), **SPEECH)
    *events, reply = omni.stream(user("Hi"), **SPEECH)
    assert reply.codes == whole.codes and snr_db(reply.audio, whole.audio) >= 55
    assert np.array_equal(np.concatenate([x.audio for x in events if isinstance(x, AudioChunk)]), reply.audio)


def test_max_speech_tokens_holds_for_the_whole_reply_and_is_told(omni, short_passages, monkeypatch):
    monkeypatch.setattr(talker, "MAX_SPEECH_TOKENS", 30)
    whole = omni.generate(user("Hi"), **SPEECH)
    reply = omni.generate(user("Hi"), **SPEECH, max_speech_tokens=41)
    assert reply.codes == whole.codes[:40] and reply.text == whole.text
    assert "reached max_speech_tokens, which is 41" in reply.warnings[0]
    assert len(reply.spoken_text) < len(reply.text)


def test_a_speech_longer_than_the_dits_tables_of_positions_is_the_same(omni, monkeypatch):
    dit, voice = omni.engine.model.runner("dit"), omni.engine.model.weights.voice("Ethan")
    codes = torch.randint(dit.config.num_codes, (12 * (max(dit.sizes) + 9),)).tolist()

    def mel():
        return complete(dit.mel(codes, voice, torch.Generator().manual_seed(0), EULER)).numpy()

    expected = mel()
    monkeypatch.setattr(dit_runner, "ROTARY_BLOCKS", max(dit.sizes) + 2)
    assert 80 < snr_db(mel(), expected) < np.inf
