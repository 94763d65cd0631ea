import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qwen25_omni_neuron.transcription.pieces import find_pieces, split_at_pauses
from support.realtime import spoken

RATE = 16000
SENTENCES = ("The ducks are on the pond.", "No.", "She sells six fresh fish to the chef.")


@given(st.integers(0, 20 * RATE), st.integers(2 * RATE, 5 * RATE), st.integers(1, 40))
def test_pieces_hold_every_sample_and_none_is_a_scrap(count, longest, blocks):
    samples = np.random.default_rng(count).random(count, np.float32)
    pieces = list(split_at_pauses(np.array_split(samples, blocks), longest))
    assert np.array_equal(np.concatenate([samples[:0], *pieces]), samples)
    assert all(min(count, RATE // 2) <= len(piece) <= longest for piece in pieces)


@pytest.mark.parametrize(
    ("pauses", "ends"),
    [
        ({21: 0.01, 47: 0.01}, [21, 47, 70]),
        ({1: 0.01, 29: 0.5, 31: 0.01, 45: 0.01}, [1, 31, 45, 70]),
        ({5: 0.01, 20: 0.011, 45: 0.01}, [20, 45, 70]),  # of two that are alike, the later
        ({25: 0.01, 50: 0.01, 68: 0.001}, [25, 50, 70]),
        ({20: 0.01, 39: 0.01, 68: 0.01}, [20, 39, 68, 70]),
    ],
    ids=str,
)
def test_cuts_fall_in_the_best_pause_wherever_it_is(pauses, ends):
    samples = np.random.default_rng(0).normal(size=70 * RATE)
    for second, level in pauses.items():
        samples[second * RATE :][: RATE // 2] *= level
    lengths = [len(piece) for piece in split_at_pauses(np.array_split(samples, 70), 30 * RATE)]
    assert list(np.cumsum(lengths) // RATE) == ends


def test_sound_that_swells_with_no_pause_is_not_cut_into_scraps():
    samples = np.random.default_rng(0).normal(size=70 * RATE) * np.geomspace(0.001, 1, 70 * RATE)
    assert min(map(len, split_at_pauses([samples], 30 * RATE))) > 10 * RATE


def at_level(samples, decibels):
    return (samples / np.sqrt(np.mean(np.square(samples, dtype=float))) * 10 ** (decibels / 20)).astype("f4")


def room(seconds, decibels, slope=1, seed=0):
    """Noise whose power falls as frequency ** -slope from 20 Hz, with mains hum and an offset."""
    count = round(seconds * RATE)
    spectrum = np.fft.rfft(np.random.default_rng(seed).normal(size=count))
    noise = np.fft.irfft(spectrum / np.maximum(np.fft.rfftfreq(count, 1 / RATE), 20) ** (slope / 2), count)
    hum = sum(np.sin(2 * np.pi * hertz * np.arange(count) / RATE) for hertz in (60, 120, 180))
    return at_level(noise, decibels) + at_level(hum, decibels - 6) + np.float32(0.01)


def times(samples, longest=30, gap=1):
    return [(each.start, each.end) for each in find_pieces(samples, 0, longest * RATE, gap * RATE)]


@pytest.mark.parametrize("slope", [0, 1, 2])
@pytest.mark.parametrize("decibels", [-200, -70, -45])
def test_room_noise_is_silence(decibels, slope):
    assert times(room(30, decibels, slope)) == []


@pytest.mark.parametrize("count", [1, 100, RATE])
def test_zeros_are_silence_at_any_length(count):
    assert times(np.zeros(count, np.float32)) == []


@pytest.mark.parametrize(("voice", "noise"), [(-20, -200), (-20, -45), (-60, -70), (-55, -60), (-70, -200)])
def test_speech_is_found_where_it_is_however_quiet(voice, noise):
    samples, expected = room(20, noise), []
    for second, text in zip((2, 8, 13), SENTENCES, strict=True):
        speech = at_level(spoken(text, RATE), voice)
        samples[second * RATE :][: len(speech)] += speech
        expected.append((second, second + len(speech) / RATE))
    assert np.array(times(samples)) == pytest.approx(np.array(expected), abs=0.25)


def test_a_quiet_word_with_no_background_is_kept():
    assert len(times(at_level(spoken("No.", RATE), -60))) == 1


def test_a_quiet_melody_with_no_rest_and_a_loud_held_note_are_kept():
    pitch = np.repeat([262, 330, 392, 523, 440, 349, 294, 494] * 2, RATE // 2)
    melody = at_level(np.sin(2 * np.pi * np.cumsum(pitch) / RATE), -55)
    note = at_level(np.sin(2 * np.pi * 440 * np.arange(8 * RATE) / RATE), -35)
    assert times(melody + room(8, -70)) == times(note) == [(0, 8)]


def test_subtitles_of_unbroken_speech_are_short_and_cut_between_sentences():
    sentence = np.pad(at_level(spoken(SENTENCES[2], RATE), -20), (0, RATE // 2))
    found = times(np.tile(sentence, 8), longest=6)
    assert len(found) >= 4 and all(end - start <= 6 for start, end in found)
    period = len(sentence) / RATE
    assert all(abs(start - round(start / period) * period) < 0.15 for start, _ in found)


@settings(max_examples=30)
@given(st.lists(st.integers(1, 3 * RATE), min_size=1, max_size=6), st.integers(2, 6))
def test_pieces_are_in_order_and_hold_all_the_sound(lengths, longest):
    random = np.random.default_rng(0)
    samples = np.concatenate([random.normal(0, 0.2, n) * (i % 2) for i, n in enumerate(lengths)])
    left, reached = samples.copy(), 0
    for piece in find_pieces(samples, 0, longest * RATE, RATE):
        assert reached <= piece.first and piece.count <= longest * RATE and piece.start < piece.end
        reached = piece.first + piece.count
        left[piece.first : reached] = 0
    assert reached <= len(samples) and np.count_nonzero(left) < RATE // 100
