"""The vocoder's pool: its threads, its pauses and its count of cores."""

import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from qwen25_omni_neuron.components.calls import Call
from qwen25_omni_neuron.components.vocoder.threads import follow_share
from qwen25_omni_neuron.engine import host_pool
from qwen25_omni_neuron.engine.host_pool import HostPool, free_cores
from qwen25_omni_neuron.engine.scheduler import ReadyCall


@pytest.fixture
def vocoder(omni):
    return omni.engine.model.runner("vocoder")


@pytest.fixture
def pool():
    ended = queue.SimpleQueue()
    pool = HostPool(4, on_done=lambda: ended.put(None))

    def results(count):
        for _ in range(count):
            ended.get(timeout=60)
        return [outcome.results[0] for outcome in pool.finished()]

    pool.results = results
    yield pool
    pool.close()


def call(vocoder, work):
    return ReadyCall(Call(vocoder, work), since=0)


def threads_now():
    follow_share()
    return torch.get_num_threads()


def test_calls_run_at_once_each_on_its_share_and_change_no_other_threads(vocoder, pool):
    before, together = torch.get_num_threads(), threading.Barrier(3, timeout=60)

    def work():
        first = threads_now()
        together.wait()
        together.wait()
        return first, threads_now()

    one, other = call(vocoder, work), call(vocoder, work)
    pool.assign({one: 3, other: 5})
    together.wait()
    with ThreadPoolExecutor() as fresh:
        assert fresh.submit(torch.get_num_threads).result() == torch.get_num_threads() == before
    pool.assign({one: 7, other: 1})
    together.wait()
    assert pool.results(2) == [(3, 7), (5, 1)]


def test_the_samples_do_not_depend_on_the_share(vocoder, pool):
    mel = torch.randn(70, 80, generator=torch.Generator().manual_seed(0)) - 5
    pool.assign({call(vocoder, partial(vocoder.stream().preview, mel)): threads for threads in (1, 2, 3)})
    expected = vocoder.stream().preview(mel)
    assert [torch.equal(each, expected) for each in pool.results(3)] == [True] * 3


def test_a_call_that_loses_its_cores_pauses_while_others_run_and_closing_ends_it(vocoder, pool):
    begun, ended = threading.Event(), threading.Event()

    def work():
        begun.wait(60)
        vocoder.stream().push(torch.zeros(1, 80))
        ended.set()

    paused, unstarted = call(vocoder, work), call(vocoder, work)
    pool.assign({paused: 4})
    urgent = call(vocoder, lambda: len(vocoder.stream().preview(torch.zeros(40, 80))))
    pool.assign({paused: 0, unstarted: 0, urgent: 1})
    begun.set()
    assert pool.results(1) == [40 * vocoder.samples_per_frame]
    assert pool.running == [paused] and not ended.is_set()
    pool.close()
    assert ended.is_set()


@pytest.mark.parametrize(
    ("threads", "affinity", "files", "drives_neuron", "expected"),
    [
        (6, 12, {}, False, 6),
        (6, 12, {"cpu.max": "max 100000"}, True, 5),
        (6, 3, {}, False, 3),
        (6, 12, {"cpu.max": "250000 100000"}, False, 3),
        (6, 12, {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, False, 2),
        (6, 12, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, False, 6),
        (1, 12, {}, True, 1),
    ],
)
def test_the_free_cores(monkeypatch, tmp_path, threads, affinity, files, drives_neuron, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host_pool, "CGROUP", tmp_path)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)), raising=False)
    assert free_cores(drives_neuron) == expected
