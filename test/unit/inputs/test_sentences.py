"""Where a text to read aloud is split."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron.inputs.script.sentences import seconds_to_say, sentence_starts, split_text

STOP, COMMA = "\N{IDEOGRAPHIC FULL STOP}", "\N{FULLWIDTH COMMA}"
SENTENCES = [
    "We met Prof. Lind by the bridge. ",
    "It was Oslo vs. Bergen, and J. K. Li's dog won! ",
    "Bring fruit, e.g. Spanish oranges. ",
    "Take bus No. 7 on Jan. 5 for 3.50 euros. ",
    "Am 3. Mai kommt Herr Roth bzw. Frau Roth. ",
    "Vino la Sra. García. ",
    "Open file.Name at example.com/a?b=C today. ",
    "1. Open the gate.\n",
    "**Boats came in, slowly, at noon.** ",
    "«Les bateaux, lents, rentraient tard.» ",
    "« Les bateaux rentraient tard. » ",
    '"Go!" Tom said. ',
    "\N{DUCK} A line\nthat wraps. ",
    "a title\n\n",
    f"“今天下雨{COMMA}我们看书{STOP}”",
    "港口很安静,我们去看船!",
    "यह घर है। ",
]


@pytest.mark.parametrize("sentence", SENTENCES)
def test_sentences_are_found_and_no_unfinished_text_gives_a_wrong_one(sentence):
    text, starts = sentence * 3, [len(sentence), 2 * len(sentence)]
    assert sentence_starts(text) == starts
    for length in range(len(text)):
        assert set(sentence_starts(text[:length])) <= set(starts), text[:length]


@pytest.mark.parametrize("sentence", SENTENCES)
def test_a_long_text_is_cut_only_between_sentences(sentence):
    for most_bytes in range(100, 150, 7):
        passages = split_text(sentence * 600, 1000, most_bytes)
        assert all(each.endswith(sentence.strip()) for each in passages)


def test_a_quotation_has_sentences_of_its_own():
    assert sentence_starts('"We left. It rained. We ran."') == [10, 21]


def test_the_time_to_say_a_text_is_what_a_passage_is_measured_by():
    text = "Call 911 NOW, 好"
    assert list(split_text(text, seconds_to_say(text) + 0.01, 100)) == [text]
    assert len(list(split_text(text, seconds_to_say(text) - 0.01, 100))) == 2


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
        (["Well,", "ask Prof. Li today"], " ", 20),
        (["ask Prof. Li now", "or never"], " ", 18),
        (["it rained.", "we stayed home"], " ", 18),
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
