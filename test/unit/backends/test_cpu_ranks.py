"""The lives of the rank processes."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from qwen25_omni_neuron import Omni
from qwen25_omni_neuron.errors import EngineError
from support.builds import user
from support.spying import wait_until

PATIENCE = 120  # seconds; only a hang gets near it

UNGUARDED_SCRIPT = """
import sys
with open(sys.argv[2], "a") as log:
    log.write("ran\\n")
from qwen25_omni_neuron import Omni
omni = Omni.load(sys.argv[1], progress=False)
print(omni.generate([{"role": "user", "content": "Hello"}], max_new_tokens=3).token_ids, flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def sharded(build, standin):
    return build(standin, tensor_parallel_size=2)


def survivors(processes):
    deadline = time.monotonic() + PATIENCE
    while (alive := list(filter(is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.02)
    for process in alive:
        process.kill()
    return alive


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def load_with_processes(compiled):
    omni = Omni.load(compiled, progress=False)
    watcher = psutil.Process(omni.engine.model._backends["thinker"]._ranks.process.pid)
    assert len(watcher.children()) == 2
    return omni, [watcher, *watcher.children()]


def test_a_rank_killed_during_a_reply_gives_an_error_and_ends_the_rest(sharded, monkeypatch):
    omni, processes = load_with_processes(sharded)
    thinker = omni.engine.model.runner("thinker")
    pack = thinker.pack

    def kill_at_the_first_decode(runs):
        if len(runs[0]) == 1:
            processes[-1].kill()
        return pack(runs)

    monkeypatch.setattr(thinker, "pack", kill_at_the_first_decode)
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(omni.generate, user("Hello"), max_new_tokens=8).exception(PATIENCE)
    assert isinstance(error, EngineError)
    assert error.code == "rank_died"
    assert not survivors(processes)
    with pytest.raises(EngineError, match="Load the model again"):
        omni.generate(user("Hello"))
    omni.close()


def test_a_rank_killed_while_idle_shows_in_the_health_without_a_request(sharded):
    omni, processes = load_with_processes(sharded)
    with omni:
        assert omni.engine.health().problem is None
        processes[-1].kill()
        wait_until(lambda: omni.engine.health().problem)
        assert "died while idle" in omni.engine.health().problem


def test_closing_ends_the_ranks(sharded):
    omni, processes = load_with_processes(sharded)
    omni.close()
    assert not survivors(processes)


def test_an_unguarded_script_runs_once_and_its_ranks_do_not_outlive_a_sigkill(sharded, omni, tmp_path):
    script, log = tmp_path / "script.py", tmp_path / "log"
    script.write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, script, sharded, log]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        try:
            printed = parent.stdout.readline()
            processes = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()
    assert not survivors(processes)
    assert len(processes) == 3
    assert printed == f"{omni.generate(user('Hello'), max_new_tokens=3).token_ids}\n"
    assert log.read_text() == "ran\n"
