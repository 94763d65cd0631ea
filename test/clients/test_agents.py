"""Pipecat's and LiveKit's own classes, at their defaults, against `qwen25-omni serve` on a stand-in.

They run in the environment that QWEN25_OMNI_CLIENTS_ENV names. `make test-clients` builds it.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

pytestmark = [
    pytest.mark.clients,
    pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng"),
    pytest.mark.parametrize("client", ["pipecat", "livekit"]),
]

KEY = "the-key"
SPEECH_SECONDS = 2
FLAGS = [
    *(f"--served-model-name={name}" for name in ("gpt-realtime", "gpt-realtime-2.1", "gpt-4o-mini-tts")),
    # A stand-in never stops by itself, and these clients cannot set our limits.
    *("--max-new-tokens", "8", "--max-speech-tokens", str(50 * SPEECH_SECONDS + 1)),
]


@pytest.fixture(scope="module")
def port(compiled):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "qwen25_omni_neuron", "serve", compiled, "--port", str(port), *FLAGS]
    with subprocess.Popen(command, env={**os.environ, "QWEN25_OMNI_API_KEY": KEY}) as server:
        try:
            while not is_ready(port):
                assert server.poll() is None
                time.sleep(0.2)
            yield port
        finally:
            server.terminate()


def is_ready(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", timeout=60).is_success
    except httpx.TransportError:
        return False


@pytest.fixture
def run(client, port, tmp_path):
    """Runs a scenario, which must end with no error. It inherits no key, proxy or telemetry address."""

    def report_of(scenario):
        python = Path(os.environ["QWEN25_OMNI_CLIENTS_ENV"], "bin", "python")
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path),
            "QWEN25_OMNI_API_KEY": KEY,
            "OTEL_SDK_DISABLED": "true",
            "ORT_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "1",
        }
        command = [python, Path(__file__).with_name(f"with_{client}.py"), scenario, str(port)]
        result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, timeout=400)
        report = json.loads(result.stdout)
        assert (report["errors"], result.returncode) == ([], 0)
        assert not any(reply["is_silent"] for reply in report["heard"])
        return report

    return report_of


def test_a_caller_is_greeted_answered_and_can_interrupt(run):
    report = run("conversation")

    def events(kind):
        return [event for event in report["events"] if event["type"] == kind]

    greeting, interrupted, last = (reply["seconds"] for reply in report["heard"])
    assert (greeting, last) == pytest.approx((SPEECH_SECONDS, SPEECH_SECONDS), abs=0.04)  # a player's frame
    assert interrupted < SPEECH_SECONDS / 2
    assert len(events("input_audio_buffer.committed")) == 2
    replies = [event["item"]["id"] for event in events("response.output_item.added")]
    assert len(replies) == 3
    assert [event["item_id"] for event in events("conversation.item.truncated")] == [replies[1]]
    # LiveKit may cancel a reply that the server has just stopped, and expects this error then.
    assert {event["error"]["code"] for event in events("error")} <= {"response_cancel_not_active"}


def test_text_is_spoken(run):
    (speech,) = run("speech")["heard"]
    assert speech["seconds"] == pytest.approx(SPEECH_SECONDS, abs=0.1)  # MP3 pads its ends
