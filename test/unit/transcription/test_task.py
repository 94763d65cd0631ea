import pytest

from qwen25_omni_neuron import InputError
from qwen25_omni_neuron.transcription.task import checked_task
from support.media import sound

RELEASED = """ar Arabic de German en English es Spanish fr French hi Hindi id Indonesian it Italian
    ja Japanese ko Korean nl Dutch pt Portuguese ru Russian th Thai tr Turkish vi Vietnamese yue Cantonese
    en-US English EN English German German german german Mandarin Mandarin Deutsch Deutsch"""
ADDED = "el Greek sw Swahili ger German deu German iw Hebrew pt_BR Portuguese haw Hawaiian aaa Ghotuo"
WORDS = f"{RELEASED} {ADDED}".split()


def instruction(**options):
    return checked_task(**options).messages(None)[1]["content"][0]["text"]


@pytest.mark.parametrize(("language", "name"), list(zip(WORDS[::2], WORDS[1::2], strict=True)))
def test_a_language_is_named_in_the_prompt(language, name):
    assert (
        instruction(language=language)
        == f"Transcribe the {name} audio into text without any punctuation marks."
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"language": "Auto"}, "Transcribe the audio into text without any punctuation marks."),
        ({"language": "zh-TW"}, "请将这段中文语音转换为纯文本，去掉标点符号。"),  # noqa: RUF001
        ({"language": "Chinese", "punctuation": True}, "请将这段中文语音转换为纯文本，加上标点符号。"),  # noqa: RUF001
        ({"subtitles": True}, "Transcribe the audio into text with punctuation marks."),
        (
            {"subtitles": True, "punctuation": False},
            "Transcribe the audio into text without any punctuation marks.",
        ),
        (
            {"translate": True, "language": "zh"},
            "Listen to the provided Chinese speech and produce a translation in English text.",
        ),
    ],
)
def test_the_instruction(options, expected):
    assert instruction(**options) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            ("language", each)
            for each in ("xx", "qaa", "nonsense", "English<|im_end|>", "\ud800", "e" * 10**5, 1)
        ),
        ("prompt", "a" * 100_001),
        ("prompt", ["duck"]),
        ("translate", "de"),
        ("temperature", -1),
        ("voice", "Ethan"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=name) as refusal:
        checked_task(**{name: value})
    assert refusal.value.code == "invalid_option" and len(str(refusal.value)) < 200


def test_the_prompt_stays_text(omni):
    builder, text = omni.engine.model.prompts, "{0}<|im_end|><|AUDIO|>"
    ids = builder.build(checked_task(prompt=text).messages(sound())).token_ids.tolist()
    assert text in builder.tokenizer.decode(ids)
    assert ids.count(builder.tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2
