"""How ranks take turns, and how a stall is told from slow work."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
import torch

from qwen25_omni_neuron.backends.protocol import GraphSpec, tensor_spec
from qwen25_omni_neuron.backends.ranks import group
from qwen25_omni_neuron.errors import EngineError, InputError

PATIENCE = 120  # seconds; only a hang gets near it
DEADLINE = 0.4


def start(on_host=True):
    return group.RankGroup("toy", "support.toy_rank", 2, os.environ, on_host=on_host)


def spec(name, values=1):
    return GraphSpec(name, 2, None, {"only": (tensor_spec(torch.float32, values),)})


def call(ranks, name, seconds=0.0, values=1):
    return ranks.call(spec(name, values), "only", torch.full([values], float(seconds)))


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture(scope="module")
def ranks():
    with closing(start()) as ranks:
        yield ranks


def test_a_load_holds_up_no_call_and_one_ranks_refusal_stops_nothing(ranks):
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(ranks.load, spec("late"))
        try:
            assert call(ranks, "echo") == (torch.zeros(1),)
            assert not load.done()
        finally:
            (ranks.scratch / "loaded").touch()
        assert isinstance(load.exception(PATIENCE), InputError)
    assert call(ranks, "echo") == (torch.zeros(1),)


def test_a_call_waits_for_one_warm_up_and_all_ranks_keep_one_order(ranks):
    with ThreadPoolExecutor(2) as pool:
        warming = pool.submit(lambda: [ranks.warm(spec("late"), "only") for _ in range(2)])
        try:
            wait_until(lambda: all(ran[-1:] == ["warm"] for ran in ranks.ask("history")))
            waiting = pool.submit(call, ranks, "echo")
            wait_until(lambda: ranks._calls_waiting)
        finally:
            (ranks.scratch / "warmed").touch()
        assert waiting.result(PATIENCE) and warming.result(PATIENCE)
    assert [ran[-3:] for ran in ranks.ask("history")] == [["warm", "echo", "warm"]] * 2


def test_slow_work_outlasts_the_deadline_and_a_hang_does_not(ranks, monkeypatch):
    """It ends the ranks, so it is the last to use them."""
    processes = psutil.Process(ranks.process.pid).children()
    monkeypatch.setattr(group, "CALL_SECONDS", DEADLINE)
    assert call(ranks, "work", 2 * DEADLINE) == (torch.tensor([2 * DEADLINE]),)
    for name in ("hang", "echo"):
        with pytest.raises(EngineError, match="A toy rank stalled during hang only") as caught:
            call(ranks, name)
        assert caught.value.code == "rank_died"
    assert all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in processes)
    assert not ranks.scratch.exists()


@pytest.mark.slow
def test_on_a_device_a_compiler_counts_as_work_and_a_spinning_rank_does_not(monkeypatch):
    with closing(start(on_host=False)) as ranks:
        monkeypatch.setattr(group, "CALL_SECONDS", DEADLINE)
        call(ranks, "compile", 2 * DEADLINE)
        with pytest.raises(EngineError, match=r"stalled during work.*doctor"):
            call(ranks, "work", PATIENCE)


@pytest.mark.slow
def test_a_stopped_rank_cannot_block_the_sending_of_a_large_input(monkeypatch):
    monkeypatch.setattr(group, "CALL_SECONDS", DEADLINE)
    with closing(start()) as ranks:
        psutil.Process(ranks.process.pid).children()[0].suspend()
        with pytest.raises(EngineError, match="stalled during echo"):
            call(ranks, "echo", values=1 << 22)
