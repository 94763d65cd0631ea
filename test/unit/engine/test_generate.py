"""What `generate` promises, beyond equal numbers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from qwen25_omni_neuron import Omni
from qwen25_omni_neuron.checkpoint.tensors import TensorFiles
from qwen25_omni_neuron.errors import EngineError, InputError
from support.builds import CONTEXT, user
from support.media import picture, write_video, write_wav
from support.reference import SPEECH_SYSTEM, Reference
from support.spying import calls_of_any_model

HELLO = user("Say something.")
IMAGE = {"type": "image", "image": picture()}
SHORT = {"voice": "Chelsie", "seed": 0, "max_new_tokens": 8, "max_speech_tokens": 10}
GREEDY = {**SHORT, "speech_temperature": 0}
END_CODES, DIT_CODES = (8292, 8294), 8194
THINKER_HEAD, TALKER_HEAD = "thinker.lm_head.weight", "talker.codec_head.weight"


def contents(reply):
    return reply.text, reply.token_ids, reply.codes, None if reply.audio is None else reply.audio.tobytes()


@pytest.fixture
def graph_calls(monkeypatch):
    return calls_of_any_model(monkeypatch)


@pytest.fixture
def edited(standin, tmp_path):
    """Copies the stand-in, and has `change` alter one of its tensors in place."""

    def edit(name, change):
        folder = shutil.copytree(standin, tmp_path / "edited")
        file = folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]
        tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
        change(tensors[name])
        save_file(tensors, file, metadata={"format": "pt"})
        return folder

    return edit


def preferring(new, old):
    """Makes a head choose `new` where it chose `old`, by more than the Talker's repetition penalty."""
    return lambda head: head[new].copy_(1.07 * head[old])


@pytest.mark.parametrize("options", [{"max_new_tokens": 6}, {**SHORT, "temperature": 1.0, "top_k": 20}])
def test_the_same_request_ten_times_with_others_in_between(omni, options):
    replies = []
    for turn in range(10):
        replies.append(contents(omni.generate(user(IMAGE, "What is this?"), **options)))
        torch.rand(1)  # nor does the global generator matter
        voice = "Ethan" if turn % 3 == 0 else None
        omni.generate(user("And this? " * turn + "?"), voice=voice, max_new_tokens=3, max_speech_tokens=2)
    assert replies == replies[:1] * 10


def test_more_callers_than_slots_each_get_their_own_reply(omni):
    def ask(number):
        return omni.generate(user(f"Count to {number}."), max_new_tokens=6).token_ids

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(6))) == list(map(ask, range(6)))


def test_another_seed_or_none_gives_another_sample(omni):
    replies = [omni.generate(HELLO, temperature=2, max_new_tokens=12, seed=s) for s in (0, 1, None, None)]
    assert len({tuple(reply.token_ids) for reply in replies}) == 4


def test_text_alone_reads_and_runs_nothing_but_the_thinker(compiled, graph_calls, monkeypatch):
    names, read = [], TensorFiles.read
    monkeypatch.setattr(TensorFiles, "read", lambda *given: names.append(given[1]) or read(*given))
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("the voices were read"))
    with Omni.load(compiled, progress=False) as omni:
        reply = omni.generate(HELLO, max_new_tokens=3)
    assert {tuple(name.split(".")[:2]) for name in names} == {("thinker", "model"), ("thinker", "lm_head")}
    assert {component for component, _ in graph_calls} == {"thinker"}
    assert (reply.audio, reply.codes, reply.speech_finish_reason) == (None, [], None)


def test_each_encoder_runs_once_for_a_spoken_reply(compiled, graph_calls, tmp_path):
    sound = {"type": "audio", "audio": str(write_wav(tmp_path / "a.wav"))}
    with Omni.load(compiled, progress=False) as omni:
        assert len(omni.generate(user(IMAGE, sound), **SHORT).token_ids) == 8
    assert [component for component, _ in graph_calls if component in ("vision", "audio")] == [
        "vision",
        "audio",
    ]


@pytest.mark.parametrize(("limit", "tokens"), [("max_new_tokens", 1), ("max_speech_tokens", 8)])
def test_with_nothing_to_speak_the_text_still_comes(omni, limit, tokens):
    reply = omni.generate(HELLO, **{**SHORT, limit: 1})
    assert reply.token_ids == omni.generate(HELLO, **SHORT).token_ids[:tokens]
    assert (reply.codes, reply.audio.shape, reply.audio.dtype) == ([], (0,), np.float32)
    assert reply.speech_finish_reason == "length"
    assert ("audio is empty" if limit == "max_new_tokens" else "reached max_speech_tokens") in reply.warnings[
        0
    ]
    assert reply.spoken_text == ""


def test_the_end_token_ends_the_reply_as_in_the_reference(omni, reference, edited, build):
    end = reference.processor.tokenizer.eos_token_id
    folder = edited(THINKER_HEAD, preferring(end, omni.generate(HELLO, **GREEDY).token_ids[4]))
    with Omni.load(build(folder), progress=False) as ending:
        reply = ending.generate(HELLO, **GREEDY)
        at_the_limit = ending.generate(HELLO, **{**GREEDY, "max_new_tokens": len(reply.token_ids)})
    expected = Reference(folder).speak(HELLO, **SHORT)
    assert (reply.token_ids, reply.codes) == (expected.token_ids, expected.codes)
    assert 1 < len(reply.token_ids) < 8
    assert reply.token_ids[-1] == end
    assert reply.finish_reason == at_the_limit.finish_reason == "stop"
    assert reply.text == reference.processor.decode(reply.token_ids, skip_special_tokens=True)


@pytest.mark.parametrize("end", END_CODES)
def test_an_end_code_ends_the_speech_as_in_the_reference(omni, edited, build, end):
    folder = edited(TALKER_HEAD, preferring(end, omni.generate(HELLO, **GREEDY).codes[4]))
    with Omni.load(build(folder), progress=False) as ending:
        reply = ending.generate(HELLO, **GREEDY)
    assert reply.codes == Reference(folder).speak(HELLO, **SHORT).codes
    assert 0 < len(reply.codes) < 9
    assert (reply.speech_finish_reason, len(reply.audio)) == ("stop", 480 * len(reply.codes))


def test_a_talker_that_favours_codes_that_the_dit_lacks_never_gives_them(omni, edited, build):
    expected = [omni.generate(HELLO, **options).codes for options in (GREEDY, SHORT)]
    lacking = [code for code in range(DIT_CODES, 8448) if code not in END_CODES]

    def favour(head):
        head[lacking] = 4 * head[(expected[0] * len(lacking))[: len(lacking)]]

    with Omni.load(build(edited(TALKER_HEAD, favour)), progress=False) as stray:
        assert [stray.generate(HELLO, **options).codes for options in (GREEDY, SHORT)] == expected
    assert max(map(max, expected)) < DIT_CODES


def test_a_stop_string_ends_the_reply_and_is_not_spoken(omni, reference):
    options = {**GREEDY, "max_new_tokens": 24, "max_speech_tokens": 30}
    whole = omni.generate(HELLO, **options)
    texts = [reference.processor.decode(whole.token_ids[:n], skip_special_tokens=True) for n in range(25)]
    kept = next(n for n in range(3, 20) if texts[n + 1][len(texts[n]) - 1 :].isascii() and texts[n])
    stop = texts[kept + 2][len(texts[kept]) :]  # two tokens long
    reply = omni.generate(HELLO, stop=["never said", stop], **options)
    assert (reply.text, reply.finish_reason) == (texts[kept], "stop")
    assert reply.token_ids == whole.token_ids[: kept + 2]
    # A reply's last token is never spoken, so this one speaks exactly the tokens before the stop string.
    assert reply.codes == omni.generate(HELLO, **{**options, "max_new_tokens": kept + 1}).codes


def test_a_reply_fills_the_context_and_no_more(omni, reference):
    def prompt(length):
        overhead = reference.inputs([SPEECH_SYSTEM, *user("7")])["input_ids"].shape[1] - 1
        return [SPEECH_SYSTEM, *user("7" * (length - overhead))]

    reply = omni.generate(prompt(CONTEXT - 3), voice="Ethan", max_speech_tokens=6)
    assert (reply.usage.prompt_tokens, reply.finish_reason, len(reply.codes)) == (CONTEXT - 3, "length", 5)
    assert reply.token_ids == reference.tokens(prompt(CONTEXT - 3), 3)
    with pytest.raises(InputError, match=r"1,021 tokens.*1,024.*max_new_tokens to 3"):
        omni.generate(prompt(CONTEXT - 3), max_new_tokens=4)
    with pytest.raises(InputError, match="1,024 tokens") as refusal:
        omni.generate(prompt(CONTEXT))
    assert refusal.value.code == "context_length_exceeded"


def test_usage_counts_what_the_reference_processor_makes(omni, reference, tmp_path):
    messages = user(
        IMAGE,
        {"type": "audio", "audio": str(write_wav(tmp_path / "a.wav"))},
        {"type": "video", "video": str(write_video(tmp_path / "a.mp4"))},
    )
    ids = reference.inputs([SPEECH_SYSTEM, *messages])["input_ids"][0].tolist()
    config = reference.model.thinker.config
    media = {
        f"{kind}_tokens": ids.count(getattr(config, f"{kind}_token_index"))
        for kind in ("audio", "image", "video")
    }
    usage = omni.generate(messages, **SHORT).usage
    text = len(ids) - sum(media.values())
    assert vars(usage.prompt_tokens_details) == {**media, "text_tokens": text, "cached_tokens": 0}
    assert vars(usage.completion_tokens_details) == {"text_tokens": 8, "audio_tokens": 9}
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (len(ids), 17, len(ids) + 17)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 5),
        ("max_new_tokens", 0),
        ("max_new_tokens", 2.5),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("speech_temperature", float("inf")),
        ("top_k", -1),
        ("top_p", 1.5),
        ("repetition_penalty", 0),
        ("stop", ""),
        ("stop", [1]),
        ("stop", 1),
        ("seed", "1"),
        ("seed", 2**64),
        ("use_audio_in_video", "yes"),
        ("voice", "Nobody"),
        ("voice", True),
    ],
)
def test_a_bad_option_is_named_and_nothing_runs(omni, graph_calls, name, value):
    with pytest.raises(InputError, match=name):
        omni.generate(HELLO, **{name: value})
    assert not graph_calls


def test_sampling_options_without_a_temperature_draw_a_warning(omni):
    assert "no effect" in omni.generate(HELLO, top_p=0.5, max_new_tokens=1).warnings[0]
    assert not omni.generate(HELLO, top_p=0.5, temperature=1, max_new_tokens=1).warnings


def test_media_that_encodes_to_nan_is_refused_and_frees_its_slot(omni, edited, build):
    folder = edited("thinker.visual.merger.ln_q.weight", lambda weight: weight.fill_(torch.nan))
    with Omni.load(build(folder), progress=False) as blind:
        for _ in range(5):  # more than there are slots
            with pytest.raises(InputError, match="One image item encodes to NaN"):
                blind.generate(user(IMAGE))
        assert contents(blind.generate(HELLO, max_new_tokens=4)) == contents(
            omni.generate(HELLO, max_new_tokens=4)
        )


def test_a_closed_omni_says_so(compiled):
    with Omni.load(compiled, progress=False) as omni:
        omni.close()  # twice does no harm
    with pytest.raises(EngineError, match="closed") as refusal:
        omni.generate(HELLO)
    assert refusal.value.code == "closed"
