"""Whatever becomes of a decoder costs one request. Jobs are library functions, which any process can load."""

import asyncio
import operator
import os
import signal
import sys
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

import psutil
import pytest

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.media_workers import pool as module
from qwen25_omni_neuron.serving.media_workers.pool import MediaWorkers
from support.builds import user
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
        job(sys.exit, 0),
        job(bytearray, 2 * MIB << 20),
    ],
    ids=["crash", "exit", "memory"],
)
def test_a_failing_decoder_fails_its_request_alone(workers, bad):
    good = job(bytearray, MIB << 18)

    async def side_by_side():
        return await asyncio.gather(workers.run(bad), workers.run(good), return_exceptions=True)

    failed, beside = asyncio.run(side_by_side())
    assert isinstance(failed, InputError) and failed.code == "decoder_failed"
    assert beside is False and asyncio.run(workers.run(good)) is False


def test_a_hanging_decoder_is_stopped(workers, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(InputError, match="limits of 1 s"):
        limit_seconds(patched, workers, 1)
        asyncio.run(workers.run(job(time.sleep, 600)))
    assert asyncio.run(workers.run(job(len, ""))) is False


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
        with monkeypatch.context() as patched, pytest.raises(TimeoutError):
            patched.setattr(module, "START_SECONDS", 0.1 - ServerConfig.decode_seconds)
            pid(workers)
        assert pid(workers) != stuck and not psutil.pid_exists(stuck)


def test_a_worker_that_dies_while_idle_is_replaced(workers):
    idle = pid(workers)
    os.kill(idle, signal.SIGKILL)
    wait_until(lambda: not workers._pool.active)
    assert pid(workers) != idle
