"""A reply's text, however its bytes fall into tokens."""

from contextlib import suppress
from itertools import accumulate, pairwise

from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers.models.qwen2.tokenization_qwen2 import bytes_to_unicode

from qwen25_omni_neuron.engine.sampling.detokenizer import Detokenizer

BYTES = bytes_to_unicode()
ALPHABET = "ab é語🦆"
TEXTS = st.text(ALPHABET, max_size=20)
STOPS = st.lists(st.text(ALPHABET, min_size=1, max_size=3), min_size=1, max_size=3)


@st.composite
def tokenized(draw, contents):
    data = draw(contents)
    cuts = sorted(draw(st.lists(st.integers(0, len(data)), max_size=30)))
    return [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]  # an empty one is special


def decoded(tokens):
    return b"".join(tokens).decode(errors="replace")


def transcribe(tokens, stops=()):
    """The detokenizer, the pieces that it released, and the tokens that it took."""
    # A byte-level tokenizer, as Qwen's is, whose vocabulary is these tokens.
    spelled = ["".join(BYTES[byte] for byte in token) or "<|special|>" for token in tokens]
    vocabulary = {text: index for index, text in enumerate(dict.fromkeys(spelled))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|special|>"])
    transcript, pieces = Detokenizer(tokenizer, stops), []
    while len(pieces) < len(tokens) and not transcript.stopped:
        pieces.append(transcript.add(vocabulary[spelled[len(pieces)]]))
    return transcript, [*pieces, transcript.finish()], tokens[: len(pieces)]


@given(tokenized(st.binary(max_size=20) | TEXTS.map(lambda text: text.encode()[1:-1])))
def test_the_pieces_join_into_the_decoded_text_even_where_the_bytes_are_not_utf8(tokens):
    transcript, pieces, _ = transcribe(tokens)
    assert "".join(pieces) == transcript.text == decoded(tokens)


@given(tokenized(TEXTS.map(str.encode)))
def test_text_is_released_by_each_token_that_ends_a_character_and_no_character_is_split(tokens):
    _, pieces, _ = transcribe(tokens)
    expected = ""
    for released, data in zip(accumulate(pieces[:-1]), accumulate(tokens), strict=True):
        with suppress(UnicodeDecodeError):
            expected = data.decode()
        assert released == expected


@given(tokenized(TEXTS.map(str.encode)), STOPS)
def test_no_part_of_a_stop_string_is_released(tokens, stops):
    transcript, pieces, taken = transcribe(tokens, stops)
    text = decoded(taken)
    matches = [text.index(stop) for stop in stops if stop in text]
    assert "".join(pieces) == transcript.text == text[: min(matches, default=None)]
    assert transcript.stopped == bool(matches)
    assert not any(stop in decoded(taken[:-1]) for stop in stops)
    assert transcript.text.encode().startswith(b"".join(taken[: transcript.released_tokens]))


def test_the_start_of_a_stop_string_is_held_until_it_is_ruled_out():
    transcript, pieces, _ = transcribe([b"one <", b"/", b"b> <"], ["</s>"])
    assert pieces == ["one ", "", "</b> ", "<"]
    assert (transcript.stopped, transcript.released_tokens) == (False, 3)
