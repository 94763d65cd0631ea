"""The graphs that score a chunk, against the full logits."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron.components.thinker.scores import GROUP, group_count, reduce_logits
from support.runners import PRIMITIVES, load_runner
from support.scoring import assert_scores_equal_single_calls


def reduced(logits, next_ids):
    groups = (next_ids[:, None] // GROUP).int()
    return reduce_logits(logits, groups, torch.arange(group_count(logits.shape[1]), dtype=torch.int32))


@given(vocabulary=st.integers(20, 5000), levels=st.sampled_from([2, 30, 10**6]), seed=st.integers(0, 99))
def test_the_groups_hold_the_next_token_and_the_likeliest_with_ties_to_the_lower_id(vocabulary, levels, seed):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randint(levels, (3, vocabulary), generator=generator) * (200 / levels) - 100
    next_ids = torch.randint(vocabulary, (3,), generator=generator)
    totals, groups, values = reduced(logits, next_ids)
    assert torch.allclose(totals[:, 0], logits.logsumexp(-1), atol=1e-4)
    assert torch.equal(values[range(3), 0, next_ids % GROUP], logits[range(3), next_ids])
    for rank, likeliest in enumerate(np.argsort(-logits.numpy(), kind="stable").T[:20], 1):
        assert (groups[:, 1 : 1 + rank].numpy() == likeliest[:, None] // GROUP).any(1).all()


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_shows_in_its_total_and_indexes_nothing_outside(fault):
    logits = torch.randn(2, 1000, generator=torch.Generator().manual_seed(0))
    logits[1, 500] = fault
    totals, groups, _ = reduced(logits, torch.tensor([0, 0]))
    assert totals.isfinite().flatten().tolist() == [True, False]
    assert groups.min() >= 0 and groups.max() < group_count(1000)


@pytest.mark.parametrize("primitives", PRIMITIVES)
def test_a_chunk_scores_as_single_calls_do(standin, primitives):
    assert_scores_equal_single_calls(
        load_runner(standin, "thinker", primitives), load_runner(standin, "thinker")
    )
