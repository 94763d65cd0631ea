"""A server on loopback, and a way to run clients against it.

The clients run in the environment that QWEN25_OMNI_CLIENTS_ENV names. `make test-clients` builds it.
"""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

KEY = "the-key"
GUARD = Path(__file__).with_name("guard")
TRAINED = {
    "components": ["thinker", "audio"],
    "max_model_len": 8192,  # the default, which a chat app's tools nearly fill
    "max_num_seqs": 1,
    "buckets": {
        "thinker_prefill": [(64, 1024), *((256, context) for context in range(1024, 8193, 1024))],
        "thinker_decode": [(1, 1024), (1, 8192)],
    },
}
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_MODE": "PRODUCTION",  # or it looks for a .env file
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


@pytest.fixture(scope="module")
def start():
    """Starts a server for the rest of the module, and returns its port.

    `program` is given the port, and returns the command and its environment.
    """

    def started(program, folder=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command, environment = program(port)
        server = stack.enter_context(subprocess.Popen(command, env=environment, cwd=folder))
        stack.callback(server.terminate)
        while not is_ready(port):
            assert server.poll() is None
            time.sleep(0.2)
        return port

    with ExitStack() as stack:
        yield started


@pytest.fixture(scope="module")
def serve(start):
    """Starts `qwen25-omni serve`, and returns its port."""

    def started(compiled, *flags):
        command = [sys.executable, "-m", "qwen25_omni_neuron", "serve", compiled, *flags]
        return start(lambda port: ([*command, f"--port={port}"], {**os.environ, "QWEN25_OMNI_API_KEY": KEY}))

    return started


def is_ready(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", timeout=60).is_success
    except httpx.TransportError:
        return False


@pytest.fixture(scope="module")
def port(serve, build, trained_standin):
    """That of a server on the trained stand-in, unless a module has its own."""
    return serve(build(trained_standin, **TRAINED), "--served-model-name=omni", "--max-new-tokens=128")


@pytest.fixture
def key():
    return KEY


@pytest.fixture
def home(tmp_path_factory):
    """The clients' home, in which the guard lists the addresses that it has refused."""
    folder = tmp_path_factory.mktemp("home")  # short enough for a socket's path
    (folder / "refused").touch()
    return folder


@pytest.fixture
def guarded(home):
    """Makes the environment of a client that may reach only one port. It inherits no key or proxy."""

    def environment(port):
        return {
            **OFFLINE,
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "TMPDIR": str(home),
            "PYTHONPATH": str(GUARD),
            "SERVER_PORT": str(port),
            "OPENAI_API_KEY": KEY,
        }

    return environment


@pytest.fixture
def python(port, home, guarded):
    """Runs the clients' Python against the server on `port`."""
    program = Path(os.environ["QWEN25_OMNI_CLIENTS_ENV"], "bin", "python").absolute()
    environment = guarded(port) | {
        "QWEN25_OMNI_API_KEY": KEY,
        "OPENAI_BASE_URL": f"http://127.0.0.1:{port}/v1",
    }

    def run(*arguments):
        command = [program, *map(str, arguments)]
        result = subprocess.run(
            command, env=environment, cwd=home, stdout=subprocess.PIPE, text=True, timeout=600
        )
        assert not (home / "refused").read_text(), "The client tried to reach other addresses."
        return result

    return run
