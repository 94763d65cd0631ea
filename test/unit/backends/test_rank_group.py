"""How ranks take turns, and how a stall is told from slow work."""

import os
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch

from qwen25_omni_neuron.backends.protocol import GraphCall, GraphSpec, tensor_spec
from qwen25_omni_neuron.backends.ranks import group
from qwen25_omni_neuron.backends.ranks.barrier import Barrier
from qwen25_omni_neuron.errors import EngineError, InputError
from qwen25_omni_neuron.tracebacks import frames_of

PATIENCE = 120  # seconds; only a hang gets near it
DEADLINE = 0.4


def start(on_host=True):
    ranks = group.RankGroup("toy", "support.toy_rank", 2, os.environ, on_host=on_host)
    for name in ("echo", "late", "held", "work", "compile", "hang", "fail"):
        ranks.load(spec(name), None)
    return ranks


def spec(name, values=1):
    return GraphSpec(name, 2, None, {"only": (tensor_spec(torch.float32, values),)})


def submit(ranks, name, value=0.0, values=1):
    return ranks.submit(spec(name, values), GraphCall("only", (torch.full([values], float(value)),)))


def call(ranks, name, seconds=0.0, values=1):
    return submit(ranks, name, seconds, values).result(PATIENCE)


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
        load = pool.submit(ranks.load, spec("refused"), None)
        try:
            assert call(ranks, "echo") == (torch.zeros(1),)
            assert not load.done()
        finally:
            (ranks.scratch / "loaded").touch()
        assert isinstance(load.exception(PATIENCE), InputError)
        assert "toy_rank.py" in frames_of(load.exception())
    assert call(ranks, "echo") == (torch.zeros(1),)


def test_a_call_waits_for_one_warm_up_and_all_ranks_keep_one_order(ranks):
    with ThreadPoolExecutor(2) as pool:
        warming = pool.submit(lambda: [ranks.warm(spec("late"), "only") for _ in range(2)])
        try:
            wait_until(lambda: all(ran[-1:] == ["warm"] for ran in ranks.ask("history")))
            waiting = submit(ranks, "echo")
        finally:
            (ranks.scratch / "warmed").touch()
        assert waiting.result(PATIENCE) and warming.result(PATIENCE)
    assert [ran[-5:] for ran in ranks.ask("history")] == [["warm", "late", "echo", "warm", "late"]] * 2


def test_a_second_call_is_queued_while_the_first_runs_and_each_keeps_its_own_tensors(ranks):
    first, second = submit(ranks, "held", 1, values=5), submit(ranks, "echo", 2, values=1 << 20)
    assert not first.done() and not second.done()
    (ranks.scratch / "released").touch()
    results = [*first.result(PATIENCE), *second.result(PATIENCE)]
    for value in (3, 4):  # these use the same memory again
        assert call(ranks, "echo", value, values=9)[0].eq(value).all()
    assert [(each.unique().item(), len(each)) for each in results] == [(1, 5), (2, 1 << 20)]


def test_more_than_a_containers_dev_shm_goes_by_neither_that_nor_a_socket(ranks, monkeypatch):
    sent, send = [], group.Pipe.send_encoded
    monkeypatch.setattr(group.Pipe, "send_encoded", lambda *given: (sent.append(len(given[1])), send(*given)))
    assert call(ranks, "echo", 7, values=20_000_000)[0].eq(7).all()
    assert len(sent) == 2 and max(sent) < 100
    for process in psutil.Process(ranks.process.pid).children():
        maps = Path(f"/proc/{process.pid}/maps").read_text()
        assert "/memfd:qwen25-omni (deleted)" in maps and "/dev/shm" not in maps


def test_a_ranks_error_keeps_its_traceback_and_fails_the_call_behind_it_too():
    with closing(start()) as ranks:
        queued = submit(ranks, "held"), submit(ranks, "fail")
        (ranks.scratch / "released").touch()
        assert queued[0].result(PATIENCE)
        with pytest.raises(
            EngineError, match=r"failed during fail only \(ValueError: a private prompt\)"
        ) as later:
            call(ranks, "echo")
        for error in (queued[1].exception(PATIENCE), later.value):
            assert "in deep_in_a_graph" in "".join(traceback.format_exception(error.__cause__))
            assert "in deep_in_a_graph" in frames_of(error) and "a private prompt" not in frames_of(error)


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
def test_a_stopped_rank_cannot_block_a_call_with_a_large_input(monkeypatch):
    monkeypatch.setattr(group, "CALL_SECONDS", DEADLINE)
    with closing(start()) as ranks:
        psutil.Process(ranks.process.pid).children()[0].suspend()
        with pytest.raises(EngineError, match="stalled during echo"):
            call(ranks, "echo", values=1 << 22)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_no_rank_leaves_a_meeting_before_all_have_come(size):
    barrier, come = Barrier(size), [0] * size

    def meet(rank):
        for meeting in range(1, 300):
            time.sleep(0.001 * (meeting % 50 == rank))
            come[rank] = meeting
            barrier.wait(rank)
            yield min(come) >= meeting

    with ThreadPoolExecutor(size) as ranks:
        assert all(map(all, ranks.map(lambda rank: list(meet(rank)), range(size))))
