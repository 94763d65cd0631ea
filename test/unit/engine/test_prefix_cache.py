"""Which slot a prompt gets, with no model."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron.engine.prefix_cache import PrefixCache

CAPACITY, CHUNK = 512, 8


def run(cache, tokens, speaks=True):
    """Does what a request does to the cache, and returns its slot and the rows that it reused."""
    row_ids = torch.stack([torch.tensor(tokens), *[torch.arange(len(tokens))] * 3])
    slot = cache.take(row_ids, speaks=speaks)
    reused = slot.rows
    assert torch.equal(slot.row_ids, row_ids[:, :reused]) and reused < len(tokens)
    slot.extend(row_ids[:, reused:], torch.zeros(len(tokens) - reused, 1) if speaks else None)
    cache.give_back(slot)
    return slot.index, reused


@given(
    shared=st.integers(0, 100),
    own=st.lists(st.integers(1, 100), min_size=1, max_size=4),
    abandoned=st.lists(st.integers(1, 500), max_size=6),
)
def test_conversations_that_take_turns_all_resume_while_there_is_a_slot_for_each(shared, own, abandoned):
    cache = PrefixCache(4, CAPACITY, CHUNK)
    for index, length in enumerate(abandoned):
        run(cache, [100 + index] * length)
    chats = [[0] * shared + [1 + index] * length for index, length in enumerate(own)]
    for chat in chats:
        run(cache, chat)
    for _ in range(3):
        for chat in chats:
            before = len(chat)
            chat += [9, 9]
            assert run(cache, chat)[1] == before


def test_of_idle_slots_the_one_that_loses_least_is_taken():
    cache = PrefixCache(4, CAPACITY, CHUNK)
    slots = [run(cache, [token] * length)[0] for token, length in enumerate((300, 10, 200))]
    for turn in range(1, 5):
        run(cache, [7] * turn)
    assert run(cache, [8] * 5)[0] == slots[1]


def test_a_long_shared_prefix_is_reused_in_whole_chunks_once_no_slot_is_empty():
    cache = PrefixCache(2, CAPACITY, CHUNK)
    assert [run(cache, [0] * 30 + [question] * 4)[1] for question in range(1, 5)] == [0, 0, 24, 24]


def test_a_repeated_prompt_takes_its_own_slot_and_rounds_as_it_did():
    cache = PrefixCache(4, CAPACITY, CHUNK)
    assert [run(cache, [1] * 24) for _ in range(2)] == [(0, 0), (0, 16)]


def test_a_spoken_turn_after_a_text_one_resumes_where_the_last_spoken_one_ended():
    cache = PrefixCache(4, CAPACITY, CHUNK)
    turns = [(13, True), (19, False), (22, True), (25, True)]
    assert [run(cache, [1] * length, speaks)[1] for length, speaks in turns] == [0, 13, 13, 22]
