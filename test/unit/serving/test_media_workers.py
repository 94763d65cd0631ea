"""Whatever becomes of a decoder costs one request. Jobs are library functions, which any process can load."""

import asyncio
import math
import operator
import os
import resource
import signal
import sys
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch

from qwen25_omni_neuron.errors import EngineError, InputError
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.media_workers import pool as module
from qwen25_omni_neuron.serving.media_workers import worker
from qwen25_omni_neuron.serving.media_workers.pool import MediaWorkers
from support.builds import user
from support.files import image_bytes, pcm_bytes
from support.media import picture, sound
from support.spying import wait_until

SECONDS, MIB = 600, 256


class Call:
    """Unpickling it, as the decoder's process does, makes the call."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def job(function, *arguments):
    """Makes the call in the decoder's process, and then succeeds with False."""
    return partial(operator.is_, Call(function, *arguments))


@pytest.fixture(scope="module")
def workers(omni):
    config = ServerConfig(compiled="", decode_seconds=SECONDS, decode_mib=MIB)
    started = MediaWorkers(omni.engine.model.prompts.recipe, config)
    yield started
    started.close()


def pid(workers):
    """The process id of the worker that takes this job."""
    return asyncio.run(workers.run(partial(getattr, Call(os.getpid), "real")))


def limit_seconds(monkeypatch, workers, seconds):
    monkeypatch.setattr(workers, "_config", replace(workers._config, decode_seconds=seconds))


def test_a_job_gets_the_builder_and_its_errors_keep_their_codes(workers, omni):
    build = operator.methodcaller("build", user("Hello"))
    assert list(asyncio.run(workers.run(build)).token_ids) == list(build(omni.engine.model.prompts).token_ids)
    with pytest.raises(InputError) as error:
        asyncio.run(workers.run(operator.methodcaller("build", user("Hello " * 2000))))
    assert error.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    "bad",
    [
        job(signal.raise_signal, signal.SIGSEGV),
        job(bytearray, 2 * MIB << 20),
        job(torch.empty, MIB << 20),
    ],
    ids=["crash", "memory", "tensor"],
)
def test_a_failing_decoder_fails_its_request_alone(workers, bad, caplog):
    good = job(bytearray, MIB << 18)

    async def side_by_side():
        return await asyncio.gather(workers.run(bad), workers.run(good), return_exceptions=True)

    failed, beside = asyncio.run(side_by_side())
    assert isinstance(failed, InputError) and failed.code == "decoder_failed"
    assert "media decoder" in caplog.text
    assert beside is False and asyncio.run(workers.run(good)) is False


SPEND = "import time\nend = time.process_time() + 0.4\nwhile time.process_time() < end: pass"
SPIN = job(sum, range(10**15))  # inside C, where no handler of Python's would run


def test_a_decoder_is_limited_by_its_cpu_time(workers, monkeypatch):
    limit_seconds(monkeypatch, workers, 0.5)
    monkeypatch.setattr(module, "PATIENCE", 1000)
    with pytest.raises(InputError, match=r"limit of 0\.5 s of CPU time"):
        asyncio.run(workers.run(SPIN))
    assert asyncio.run(workers.run(job(time.sleep, 0.7))) is False


def test_a_decoder_that_waits_for_ever_is_stopped_and_its_file_is_not_blamed(workers, monkeypatch):
    monkeypatch.setattr(module, "PATIENCE", 0.2 / SECONDS)
    with pytest.raises(HttpError, match="has waited") as error:
        asyncio.run(workers.run(job(time.sleep, 600)))
    assert error.value.status == 503


def test_only_a_job_in_a_long_turn_can_renew_its_time(workers, monkeypatch):
    steps = [Call(signal.setitimer, signal.ITIMER_PROF, 0), Call(worker.renew_time)]
    left = partial(next, Call(reversed, [*steps, Call(signal.getitimer, signal.ITIMER_PROF)]))
    assert asyncio.run(workers.run(left))[0] == pytest.approx(SECONDS, abs=1)
    monkeypatch.setattr(workers, "_long_turns", asyncio.Semaphore(0))
    assert asyncio.run(workers.run(left))[0] == 0


def test_long_jobs_leave_a_worker_for_short_ones_and_are_not_refused(omni, tmp_path, monkeypatch):
    os.mkfifo(gate := tmp_path / "gate")
    config = ServerConfig(compiled="", decode_workers=2)
    monkeypatch.setattr(module, "BRIEF_SECONDS", 0.3)

    async def side_by_side(workers):
        holding = asyncio.ensure_future(workers.run(job(os.open, gate, os.O_RDONLY)))
        long = asyncio.ensure_future(workers.run(job(exec, SPEND)))
        await asyncio.to_thread(wait_until, lambda: workers._long_turns._waiters)
        monkeypatch.setattr(module, "BRIEF_SECONDS", SECONDS)
        assert await workers.run(job(len, "")) is False and not (holding.done() or long.done())
        await asyncio.to_thread(gate.write_bytes, b"")
        assert await asyncio.gather(holding, long) == [False, False]

    with closing(MediaWorkers(omni.engine.model.prompts.recipe, config)) as workers:
        asyncio.run(side_by_side(workers))


def test_a_cancelled_request_ends_its_decoder(workers, tmp_path):
    began = tmp_path / "began"
    endless = partial(
        operator.is_, [Call(os.symlink, Call(str, Call(os.getpid)), began), Call(time.sleep, 6000)]
    )

    async def cancel():
        running = asyncio.ensure_future(workers.run(endless))
        await asyncio.to_thread(wait_until, began.is_symlink)
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(cancel())
    wait_until(lambda: not psutil.pid_exists(int(began.readlink().name)))


def test_messages_too_deep_to_pickle_are_bad_input(workers):
    deep = []
    for _ in range(100_000):
        deep = [deep]
    with pytest.raises(InputError, match="nested too deeply"):
        asyncio.run(workers.run(job(len, deep)))


def test_a_pool_that_is_stuck_is_replaced(omni, monkeypatch):
    with closing(
        MediaWorkers(omni.engine.model.prompts.recipe, ServerConfig(compiled="", decode_workers=1))
    ) as workers:
        stuck = pid(workers)
        os.kill(stuck, signal.SIGSTOP)
        with monkeypatch.context() as patched, pytest.raises(HttpError, match="restarted"):
            patched.setattr(module, "START_SECONDS", 0.1 - module.PATIENCE * ServerConfig.decode_seconds)
            pid(workers)
        assert pid(workers) != stuck and not psutil.pid_exists(stuck)


def test_a_worker_that_dies_while_idle_is_replaced(workers):
    idle = pid(workers)
    pool = workers._supervisor.pool()
    os.kill(idle, signal.SIGKILL)
    wait_until(lambda: not pool.active)
    assert pid(workers) != idle


@pytest.mark.parametrize(
    ("bad", "status", "code", "logged"),
    [
        (job(int, "a private prompt"), 500, "internal_error", "ValueError"),
        (job(sys.exit, 0), 500, "internal_error", "SystemExit"),
        (job(signal.raise_signal, signal.SIGKILL), 503, "media_workers_failed", "signal 9"),
    ],
    ids=["bug", "exit", "killed"],
)
def test_a_fault_of_the_server_is_logged_and_gets_a_5xx(workers, caplog, bad, status, code, logged):
    with pytest.raises(HttpError) as error:
        asyncio.run(workers.run(bad))
    assert (error.value.status, error.value.code) == (status, code)
    assert logged in caplog.text and "private" not in caplog.text + str(error.value)
    assert asyncio.run(workers.run(job(len, ""))) is False


@pytest.mark.parametrize(
    "limit", [{"decode_seconds": math.inf}, {"decode_seconds": 1e30}, {"decode_mib": 2**70}], ids=str
)
def test_a_limit_may_be_huge(workers, monkeypatch, limit):
    monkeypatch.setattr(workers, "_config", replace(workers._config, **limit))
    assert asyncio.run(workers.run(job(len, ""))) is False


def test_a_limit_must_be_a_number():
    with pytest.raises(InputError, match="decode_seconds is not a number"):
        ServerConfig(compiled="", decode_seconds=math.nan)


def test_under_a_low_ulimit_small_jobs_work_and_large_ones_blame_it(omni, caplog):
    config = ServerConfig(compiled="", decode_workers=1)
    with closing(MediaWorkers(omni.engine.model.prompts.recipe, config)) as workers:
        process = psutil.Process(pid(workers))
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + (MIB << 20),) * 2)
        assert asyncio.run(workers.run(job(bytearray, MIB << 18))) is False
        with pytest.raises(HttpError) as error:
            asyncio.run(workers.run(job(bytearray, 2 * MIB << 20)))
    assert (error.value.status, error.value.code) == (500, "out_of_memory") and "ulimit -d" in caplog.text


class DyingRecipe:
    """Its `builder` kills the worker, which leaves no time for a report."""

    def __reduce__(self):
        return partial(SimpleNamespace, builder=partial(signal.raise_signal, signal.SIGKILL)), ()


def test_workers_that_cannot_start_say_why(omni, tmp_path):
    missing = replace(omni.engine.model.prompts.recipe, folder=tmp_path)
    for recipe, cause in ((missing, "has no tokenizer"), (DyingRecipe(), "died as it started")):
        with closing(MediaWorkers(recipe, ServerConfig(compiled="", decode_workers=1))) as workers:
            with pytest.raises(EngineError, match=cause):
                workers.start()
            with pytest.raises(HttpError) as error:
                pid(workers)
            assert (error.value.status, error.value.code) == (503, "media_workers_failed")


def test_a_first_image_or_clip_has_nothing_left_to_import(omni):
    config = ServerConfig(compiled="", decode_workers=1)
    modules = partial(next, Call(iter, [Call(set, Call(getattr, Call(__import__, "sys"), "modules"))]))
    build = operator.methodcaller(
        "build", user({"image": image_bytes(picture())}, {"audio": pcm_bytes(sound())})
    )
    with closing(MediaWorkers(omni.engine.model.prompts.recipe, config)) as workers:
        before = asyncio.run(workers.run(modules))
        asyncio.run(workers.run(build))
        assert asyncio.run(workers.run(modules)) == before
