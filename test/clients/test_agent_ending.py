"""The example agent, when the server ends its call."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.clients


@pytest.fixture(scope="module")
def port(serve, compiled):
    limits = ("--max-new-tokens=60", "--max-speech-tokens=10", "--idle-seconds=1")
    return serve(compiled, "--served-model-name=gpt-realtime-2.1", *limits)


def test_the_example_agent_hangs_up(python, port):
    result = python(Path(__file__).with_name("with_pipecat.py"), "ending", port)
    assert (json.loads(result.stdout)["events"][-1]["error"]["code"], result.returncode) == (
        "session_idle",
        0,
    )
