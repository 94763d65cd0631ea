"""Whatever becomes of a decoder costs one request. Jobs are library functions, which any process can load."""

import asyncio
import operator
import os
import signal
import sys
import time
from functools import partial

import psutil
import pytest

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.media_workers import pool as module
from qwen25_omni_neuron.serving.media_workers.pool import Decoders
from support.builds import user
from support.spying import wait_until

SECONDS, MIB = 2, 256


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
def decoders(omni):
    config = ServerConfig(compiled="", decode_seconds=SECONDS, decode_mib=MIB)
    started = Decoders(omni.engine.model.prompts.recipe, config)
    yield started
    started.close()


def forks(decoders):
    return psutil.Process(decoders._process.pid).children()


def test_a_job_gets_the_builder_and_its_errors_keep_their_codes(decoders, omni):
    build = operator.methodcaller("build", user("Hello"))
    assert list(asyncio.run(decoders.run(build)).token_ids) == list(
        build(omni.engine.model.prompts).token_ids
    )
    with pytest.raises(InputError) as error:
        asyncio.run(decoders.run(operator.methodcaller("build", user("Hello " * 2000))))
    assert error.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    "bad",
    [
        job(signal.raise_signal, signal.SIGSEGV),
        job(sys.exit, 0),
        job(time.sleep, 600),
        job(bytearray, 2 * MIB << 20),
    ],
    ids=["crash", "exit", "hang", "memory"],
)
def test_a_failing_decoder_fails_its_request_alone(decoders, bad):
    good = job(bytearray, MIB << 18)

    async def side_by_side():
        return await asyncio.gather(decoders.run(bad), decoders.run(good), return_exceptions=True)

    failed, beside = asyncio.run(side_by_side())
    assert isinstance(failed, InputError) and failed.code == "decoder_failed"
    assert beside is False and asyncio.run(decoders.run(good)) is False
    wait_until(lambda: not forks(decoders))


def test_a_cancelled_request_ends_its_decoder(decoders, tmp_path):
    began = tmp_path / "began"
    endless = partial(
        operator.is_,
        [Call(signal.setitimer, signal.ITIMER_REAL, 0), Call(os.mkdir, began), Call(time.sleep, 600)],
    )

    async def cancel():
        running = asyncio.ensure_future(decoders.run(endless))
        await asyncio.to_thread(wait_until, began.exists)
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(cancel())
    wait_until(lambda: not forks(decoders))


def test_messages_too_deep_to_pickle_are_bad_input(decoders):
    deep = []
    for _ in range(100_000):
        deep = [deep]
    with pytest.raises(InputError, match="nested too deeply"):
        asyncio.run(decoders.run(job(len, deep)))


def test_a_warm_process_that_is_stuck_is_replaced(decoders, monkeypatch):
    decoders._process.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patched, pytest.raises(InputError, match="decoder"):
        patched.setattr(module, "START_SECONDS", 0.1 - SECONDS)
        asyncio.run(decoders.run(job(len, "")))
    assert asyncio.run(decoders.run(job(len, ""))) is False
