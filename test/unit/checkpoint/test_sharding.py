"""The sharding rule, at any size."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron.checkpoint.sharding import PADDING, Shard, Split

RANKS = st.integers(1, 16)


@given(total=st.integers(1, 70), ranks=RANKS, unit=st.integers(1, 3), dim=st.integers(0, 1))
def test_equal_parts_join_into_the_whole_followed_by_zeros(total, ranks, unit, dim):
    whole = torch.arange(1.0, 2 * total * unit + 1).view(-1, 2).movedim(0, dim)
    parts = [Shard(rank, ranks).split(total, unit).take(whole, dim) for rank in range(ranks)]
    joined = torch.cat(parts, dim).movedim(dim, 0)
    assert len({part.shape for part in parts}) == 1
    assert torch.equal(joined[: total * unit], whole.movedim(dim, 0))
    assert not joined[total * unit :].any()
    assert len(joined) < (total + ranks) * unit


@given(kv_heads=st.integers(1, 9), group=st.integers(1, 8), ranks=RANKS)
def test_each_query_head_is_on_one_rank_beside_its_kv_head(kv_heads, group, ranks):
    splits = [Shard(rank, ranks).split_heads(kv_heads * group, kv_heads, 4) for rank in range(ranks)]
    dealt = [head for queries, _ in splits for head in queries.units if head != PADDING]
    assert sorted(dealt) == list(range(kv_heads * group))
    assert len({(queries.width, kv.width) for queries, kv in splits}) == 1
    for queries, kv in splits:
        local_group, rest = divmod(len(queries.units), len(kv.units))
        assert rest == 0
        for place, head in enumerate(queries.units):
            assert head == PADDING or kv.units[place // local_group] == head // group


@given(kv_each=st.integers(1, 4), group=st.integers(1, 8), ranks=RANKS)
def test_heads_that_divide_are_neither_padded_nor_copied(kv_each, group, ranks):
    queries, kv = Shard(ranks - 1, ranks).split_heads(kv_each * ranks * group, kv_each * ranks, 1)
    assert (queries.width, kv.width) == (kv_each * group, kv_each)


@given(units=st.lists(st.sampled_from([PADDING, 0, 1, 2, 3]), min_size=1, max_size=6))
def test_take_picks_any_units_and_has_the_same_shape_on_meta(units):
    whole, split = torch.arange(1.0, 25).view(3, 8), Split(4, tuple(units), 2)
    expected = [torch.zeros(3, 2) if unit == PADDING else whole[:, 2 * unit : 2 * unit + 2] for unit in units]
    assert torch.equal(split.take(whole, 1), torch.cat(expected, 1))
    assert split.take(whole.to("meta"), 1).shape == (3, split.width)
