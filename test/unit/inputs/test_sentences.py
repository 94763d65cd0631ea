"""Where a text to read aloud is split."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron.inputs.script.sentences import split_text

STOP, COMMA = "\N{IDEOGRAPHIC FULL STOP}", "\N{FULLWIDTH COMMA}"


@pytest.mark.parametrize(
    ("passages", "joint", "most_bytes"),
    [
        (["One. Two!", "Three, and four."], " ", 20),
        (['He said "Go."', "Then he, too, left."], " ", 25),
        (["Hello.", "Ask Dr. J. Li, e.g. at 3.5 now."], " ", 34),
        (["A title", "Its text, and more"], "\n\n", 20),
        ([f"今天下雨{STOP}”", f"我们{COMMA}在家看书{STOP}"], "", 33),
        ([f"今天下雨{COMMA}", "我们在家看书"], "", 24),
        (["no stops here,", "only a comma"], " ", 20),
        (["no marks", "whatever"], " ", 12),
        (["今天下", "雨我们", "在家"], "", 9),
        (["ab", "e\N{COMBINING ACUTE ACCENT}c"], "", 4),
    ],
)
def test_the_best_break_is_taken(passages, joint, most_bytes):
    assert list(split_text(joint.join(passages), 1000, most_bytes + 0.5)) == passages


@pytest.mark.parametrize(
    ("sentence", "seconds"),
    [
        ("The ducks swim out on the pond at dawn. ", 9 / 2.5),  # at 150 words a minute
        (f"鸭子在池塘里游来游去{STOP}", 10 / 4),  # at 4 syllables a second
        ("8675309 ", 7 / 2.5),
    ],
)
def test_a_passage_lasts_about_as_long_as_asked(sentence, seconds):
    first, *_ = split_text(sentence * 100, 41, 10**6)
    assert 20 < first.count(sentence.strip()) * seconds < 50


@given(st.text(f"aB1 .,\n好{STOP}\N{COMBINING ACUTE ACCENT}\N{DUCK}"), st.floats(0.01, 5), st.integers(4, 40))
def test_nothing_is_lost_and_every_passage_fits(text, most_seconds, most_bytes):
    passages = list(split_text(text, most_seconds, most_bytes))
    assert "".join("".join(passages).split()) == "".join(text.split())
    assert all(0 < len(each.encode()) <= most_bytes for each in passages)
