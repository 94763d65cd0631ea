"""`verify --listen` names the speech that is clearly worse than the reference's, and no other."""

# ruff: noqa: RUF001

import json
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from qwen25_omni_neuron.cli.main import main
from qwen25_omni_neuron.diagnostics.verify import comparison
from qwen25_omni_neuron.diagnostics.verify.speech import checking, speakers
from qwen25_omni_neuron.diagnostics.verify.speech.cases import BASELINE, CASES, Utterance
from qwen25_omni_neuron.diagnostics.verify.speech.error_rate import count_errors, normalized_words
from qwen25_omni_neuron.diagnostics.verify.speech.judging import judge_case, judge_reference
from qwen25_omni_neuron.diagnostics.verify.speech.texts import CHINESE, ENGLISH, LANGUAGES
from qwen25_omni_neuron.diagnostics.verify.speech.verdict import Verdict
from support.shared import real_checkpoint

NAMES = [case.name for case in CASES]
NARROW = SimpleNamespace(dtype="bfloat16", speech_dtype="bfloat16")


@pytest.fixture
def listen(monkeypatch, tmp_path, capsys):
    """Runs the command without its comparison of tensors. Returns its exit code, output and `speech`."""
    monkeypatch.setattr(comparison, "CASES", {})

    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            main(["verify", *map(str, arguments), "--report", str(tmp_path / "report.json")])
        report = json.loads((tmp_path / "report.json").read_text())
        assert report["passed"] == (end.value.code == 0)
        return end.value.code, "".join(capsys.readouterr()), report["speech"]

    return run


def said(text, lost, passages=2):
    """An utterance whose sound is the code points of its words, without the share `lost` of them."""
    words = normalized_words(text)
    kept = " ".join(words[round(lost * len(words)) :])
    return Utterance(text, np.array([*map(ord, kept)], np.float32), passages)


def ear(sound, _language):
    return "".join(chr(int(each)) for each in sound)


def verdict_on(speak, reference_lost=0.0, settings=NARROW):
    judgements = []
    for language in LANGUAGES:
        reference = judge_reference(partial(said, lost=reference_lost), ear, language)
        judgements += [reference, *(judge_case(case, speak, ear, reference) for case in CASES)]
    return Verdict(settings, judgements)


def losing(share, *names):
    return lambda case, _language, text, _seed: said(text, share * (case.name in names))


@pytest.mark.parametrize(
    ("text", "transcript", "errors"),
    [
        ("Don’t close the window, please!", "dont CLOSE the window please", 0),
        ("close the kitchen window", "close a window now", 3),
        ("close the window", "", 3),
        ("close it", "la " * 50, 2),
        ("今天的天气，非常好。", "今天 的 天气非常好", 0),
        ("今天的天气非常好", "今天天汽非常好", 2),
    ],
)
def test_errors_are_counted_in_words_or_chinese_characters(text, transcript, errors):
    assert count_errors(text, transcript) == errors


@given(st.text(), st.text())
def test_any_text_has_no_more_errors_than_words(text, transcript):
    assert count_errors(text, text) == 0
    assert 0 <= count_errors(text, transcript) <= len(normalized_words(text))


@pytest.mark.parametrize(
    ("names", "cure"),
    [
        (["fast-whole", "fast-streamed"], "Set speech_quality to high."),
        (["live-streamed"], "Set speech_quality to high."),
        (["high-streamed", "fast-streamed", "live-streamed"], "Take the speech whole (exact_speech=True)."),
        (["text-to-speech"], "Ask for the text in a chat"),
        (["long-reply"], "set max_new_tokens"),
        (["persona"], "Give no system message"),
        (["tools"], "Give no tools"),
        (NAMES, "Compile with --speech-dtype float32"),
    ],
)
def test_worse_speech_is_named_with_the_setting_that_avoids_it(names, cure):
    verdict = verdict_on(losing(0.3, *names))
    worse = {each["case"]: each["cure"] for each in verdict.as_json()["cases"] if each["status"] == "worse"}
    assert verdict.status == "worse" and list(worse) == names
    assert all(cure in each for each in worse.values())
    assert cure in verdict.summary and all(
        f"{name} in English and Chinese" in verdict.summary for name in names
    )


def test_no_setting_is_offered_that_the_build_has_already():
    verdict = verdict_on(
        losing(0.3, *NAMES), settings=SimpleNamespace(dtype="float32", speech_dtype="float32")
    )
    assert "No setting is known" in verdict.summary and "float32" not in verdict.summary


def test_the_limit_follows_the_references_own_errors():
    assert verdict_on(losing(0.25, *NAMES), reference_lost=0.2).status == "passed"
    assert verdict_on(losing(0.25, *NAMES), reference_lost=0).status == "worse"


def test_one_bad_draw_is_not_a_fault():
    verdict = verdict_on(lambda _case, _language, text, seed: said(text, lost=seed == 0))
    assert verdict.status == "passed" and "100.0%, then 0.0%" in str(verdict)
    assert "only with the second seed: high-whole" in verdict.summary


def test_a_build_that_writes_garbage_where_the_reference_answered_is_worse():
    assert verdict_on(lambda *_: said("!!!!", 0)).status == "worse"


def test_an_ear_that_adds_words_does_not_hide_a_lost_passage():
    def wordy(sound, language):
        return "The speaker says: " + ear(sound, language)

    reference, names = judge_reference(partial(said, lost=0), wordy, ENGLISH), ["long-reply"]
    statuses = {each.name: judge_case(each, losing(0.25, *names), wordy, reference).status for each in CASES}
    assert [name for name in statuses if statuses[name] != "passed"] == names


@pytest.mark.parametrize(
    ("name", "utterance", "reason"),
    [
        ("tools", lambda _: said("", 0), "may have called the tool"),
        ("persona", lambda _: said("la " * 30, 0), "wrote too little"),
        ("long-reply", lambda text: said(text, 0, passages=1), "fitted one passage"),
    ],
)
def test_a_case_that_was_not_exercised_does_not_pass(name, utterance, reason):
    verdict = verdict_on(lambda case, _, text, seed: utterance(text) if case.name == name else said(text, 0))
    assert verdict.status == "partly_judged" and f"without {name} in English and Chinese" in verdict.summary
    assert reason in str(verdict)


def test_a_reply_in_the_wrong_language_is_no_reference():
    assert judge_reference(lambda _: said(ENGLISH.long_text, 0), ear, CHINESE).status == "not_judged"


@pytest.mark.parametrize("flag_first", [False, True])
def test_a_stand_in_cannot_be_judged(listen, compiled, monkeypatch, flag_first):
    monkeypatch.setattr(speakers, "SPEECH_FACTOR", 0.02)
    code, output, speech = listen(*(("--listen", compiled) if flag_first else (compiled, "--listen")))
    assert (code, speech["status"]) == (0, "not_judged") and "Cannot judge the speech" in output
    assert [each["case"] for each in speech["cases"]] == ["reference"] * 2


def test_a_build_without_an_ear_says_how_to_add_one(listen, build, standin):
    code, output, speech = listen(build(standin, components=["thinker", "talker", "dit"]), "--listen")
    assert (code, speech["status"]) == (0, "not_judged") and "--components thinker,talker,dit,audio" in output


def test_each_case_differs_from_the_baseline_in_what_it_names(omni, monkeypatch):
    monkeypatch.setattr(speakers, "SPEECH_FACTOR", 0.5)
    text = "The ferry leaves at seven."
    spoken = {case.name: speakers.speak_build(omni, case, ENGLISH, text, 0) for case in CASES}
    baseline = spoken[BASELINE.name]
    assert {name for name, each in spoken.items() if each.text != baseline.text} == {
        "text-to-speech",
        "persona",
        "tools",
    }
    assert spoken["text-to-speech"].text == text
    # Whole, `live` is `high`. The long reply differs only in the text that it is given.
    alike = {name for name, each in spoken.items() if np.array_equal(each.sound, baseline.sound)}
    assert alike == {"high-whole", "live-whole", "long-reply"}


@pytest.mark.parametrize("language", LANGUAGES, ids=lambda each: each.name)
def test_only_the_long_text_has_a_second_passage(language):
    qwen = AutoTokenizer.from_pretrained(real_checkpoint("7b"))

    def passages(text):
        return speakers.count_passages(qwen.encode(text), qwen.decode)

    assert [*map(passages, language.short_texts), passages(language.long_text)] == [1, 1, 1, 2]


@pytest.mark.parametrize("sound", [np.zeros(0), np.full(24000, np.nan)], ids=["empty", "nan"])
def test_a_broken_sound_holds_no_words(omni, sound):
    assert checking.transcribe(omni, sound.astype(np.float32), ENGLISH) == ""


@pytest.mark.slow
def test_real_speech_is_judged_through_the_command(listen, compiled, monkeypatch):
    """Piper speaks for transformers and, with other seeds, for the build. Whisper is the ear."""
    from support import piper_speech as speech

    theirs, read = speech.speaker(speech.voice("en_US-john-medium")), speech.voice("en_US-john-medium", 1)
    whisper = speech.whisper("tiny")
    hear = cache(lambda samples, language: whisper(np.frombuffer(samples, np.float32), language))
    damages = {}

    def speak(_omni, case, *request):
        return speech.speaker(read, damages.get(case.name))(case, *request)

    monkeypatch.setattr(checking, "LANGUAGES", [ENGLISH])
    monkeypatch.setattr(checking, "speak_reference", lambda _, __, *request: theirs(BASELINE, *request, 0))
    monkeypatch.setattr(checking, "speak_build", speak)
    monkeypatch.setattr(checking, "transcribe", lambda _, sound, language: hear(sound.tobytes(), language))
    code, output, _ = listen(compiled, "--listen")
    assert code == 0 and "No speech is clearly worse" in output

    damages |= {"live-streamed": speech.dropped_chunks(4), "long-reply": speech.lost_passage}
    code, output, judged = listen(compiled, "--listen")
    assert code == 1 and [each["case"] for each in judged["cases"] if each["status"] == "worse"] == [*damages]
    assert "live-streamed in English. Set --speech-quality to high." in output
