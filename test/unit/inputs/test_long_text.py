"""Text far beyond the context is refused after little work, and all other text keeps its exact tokens."""

import sys
import threading

import pytest

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.messages.parsing import MAX_CHARACTERS
from support.builds import user

CONTEXT = 1024


class Recorder:
    """Stands before a tokenizer, and notes the length of each text that it is given."""

    def __init__(self, tokenizer):
        self.tokenizer, self.lengths = tokenizer, []

    def encode(self, text, **options):
        self.lengths.append(len(text))
        return self.tokenizer.encode(text, **options)

    def encode_batch_fast(self, texts, **options):
        self.lengths += map(len, texts)
        return self.tokenizer.encode_batch_fast(texts, **options)


@pytest.fixture(scope="module")
def builder(either_folder, make_builder):
    return make_builder(either_folder, max_model_len=CONTEXT)


def filled(unit):
    return unit * (MAX_CHARACTERS // len(unit))


def reference_ids(builder, text):
    source = builder._template.source
    return builder.tokenizer.apply_chat_template(
        [{"role": "user", "content": text}],
        chat_template=source,
        add_generation_prompt=True,
        return_dict=False,
    )


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: user(filled("some word ")), id="words"),
        pytest.param(lambda: user(filled("a")), id="no spaces"),
        pytest.param(lambda: user(filled("鸭🦆")), id="wide characters"),
        pytest.param(lambda: user(filled("<")), id="marker starts"),
        pytest.param(lambda: user(filled("<|im_end|>")), id="markers"),
        pytest.param(lambda: user("some word " * 40) * 10_000, id="many messages"),
        pytest.param(lambda: user("some word " * 3000) * 130, id="messages shorter than a slice"),
        pytest.param(lambda: user(*["some word " * 4] * 100_000), id="many parts"),
    ],
)
def test_little_of_a_huge_text_is_tokenised(builder, monkeypatch, make):
    recorder = Recorder(builder._template._plain)
    monkeypatch.setattr(builder._template, "_plain", recorder)
    with pytest.raises(InputError, match="far more tokens than max_model_len, which is 1,024") as caught:
        builder.build(make())
    assert caught.value.code == "context_length_exceeded"
    assert 0 < sum(recorder.lengths) < MAX_CHARACTERS / 50


@pytest.mark.parametrize("unit", ["some word ", " ", "-", "\n \n", "e\u0301", "<a>鸭"])
def test_a_long_text_that_just_fits_keeps_its_tokens(either_folder, make_builder, unit):
    text = "Odd" + unit * (70_000 // len(unit))
    expected = reference_ids(builder := make_builder(either_folder, max_model_len=10**6), text)
    builder._max_model_len = len(expected) + 1
    assert builder.build(user(text)).token_ids.tolist() == expected


def test_count_is_exact_where_build_stops_counting(builder):
    text = "some word " * 10_000
    with pytest.raises(InputError, match="far more tokens"):
        builder.build(user(text))
    counted = builder.count(user(text))
    assert (counted.prompt_tokens, counted.fits) == (len(reference_ids(builder, text)), False)


def test_other_threads_run_while_a_long_text_is_tokenised(builder):
    """With forced switches off, this thread runs again only when the other one lets go of the GIL."""
    ran, noticed, interval = [], [], sys.getswitchinterval()

    def count_until_another_thread_runs():
        for _ in range(10):
            builder.count(user("some word " * 20_000))
            if ran:
                return noticed.append(True)

    counter = threading.Thread(target=count_until_another_thread_runs)
    builder.count(user("Hi"))  # a first use imports modules, which lets go of the GIL too
    sys.setswitchinterval(1000)
    try:
        counter.start()
        ran.append(True)
    finally:
        sys.setswitchinterval(interval)
    counter.join()
    assert noticed


def test_the_error_names_max_new_tokens_only_where_lowering_it_helps(builder):
    with pytest.raises(InputError) as caught:
        builder.build(user("Hi"), max_new_tokens=CONTEXT)
    caught.value.respell({"max_new_tokens": "max_tokens"})
    assert "lower max_tokens to" in str(caught.value)
    with pytest.raises(InputError, match="shorten the text") as caught:
        builder.build(user("1" * 2 * CONTEXT), max_new_tokens=5)
    assert caught.value.option is None
