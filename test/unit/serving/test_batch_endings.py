"""How `run-batch` ends when it cannot finish."""

import json
import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

from qwen25_omni_neuron import compile_model
from support.builds import user
from support.spying import wait_until


@pytest.fixture
def start(tmp_path):
    """Starts a batch that is too long to finish, as a terminal would."""
    body = {"messages": user("Hi"), "max_tokens": 4}
    lines = [{"custom_id": str(n), "url": "/v1/chat/completions", "body": body} for n in range(20_000)]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "t").mkdir()
    runs = []

    def start(compiled):
        runs.append(
            psutil.Popen(
                [sys.executable, "-m", "qwen25_omni_neuron", "run-batch", compiled, "-i", "in", "-o", "out"],
                cwd=tmp_path,
                env={**os.environ, "TMPDIR": str(tmp_path / "t")},
                stderr=subprocess.PIPE,
                text=True,
                process_group=0,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        )
        return runs[-1]

    yield start
    for run in runs:
        if run.poll() is None:
            os.killpg(run.pid, signal.SIGKILL)


def ending(run, folder):
    """The exit code and the last line, of a run that left no traceback, temporary file or failed line."""
    log = run.communicate()[1]
    assert "Traceback" not in log
    assert [path.name for path in (folder / "t").iterdir() if "torchinductor" not in path.name] == []
    assert b'"error": {' not in (folder / "out").read_bytes()
    return run.returncode, log.strip().splitlines()[-1]


def wait_for_a_result(folder):
    wait_until(lambda: (folder / "out").exists() and (folder / "out").stat().st_size, 300)


def test_ctrl_c(start, compiled, tmp_path):
    run = start(compiled)
    wait_for_a_result(tmp_path)
    os.killpg(run.pid, signal.SIGINT)
    code, said = ending(run, tmp_path)
    assert code == 130 and said.startswith("Stopped.") and "again to resume" in said


def test_a_full_disk(start, compiled, tmp_path):
    run = start(compiled)
    wait_for_a_result(tmp_path)
    run.rlimit(resource.RLIMIT_FSIZE, [(tmp_path / "out").stat().st_size + 100] * 2)
    code, said = ending(run, tmp_path)
    assert code == 1 and said.lower().startswith("error: cannot write the results (file too large)")


def test_a_rank_that_dies_as_the_weights_load(start, standin, tmp_path):
    compile_model(standin, tmp_path / "c", backend="cpu", tensor_parallel_size=2, progress=False)
    run = start(tmp_path / "c")

    def ranks():
        parents = [child for child in run.children() if "cpu.worker" in " ".join(child.cmdline())]
        return [rank for parent in parents for rank in parent.children()]

    wait_until(ranks, 300)
    ranks()[0].kill()
    code, said = ending(run, tmp_path)
    assert code == 1 and said.startswith("Error: The engine has stopped: A cpu rank")
