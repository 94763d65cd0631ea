"""Pipecat's and LiveKit's own classes, at their defaults, against `qwen25-omni serve` on a stand-in."""

import json
import shutil
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.clients,
    pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng"),
    pytest.mark.parametrize("client", ["pipecat", "livekit"]),
]

SPEECH_SECONDS = 2
NAMES = ("gpt-realtime", "gpt-realtime-2.1", "gpt-4o-mini-tts", "gpt-4o-mini-transcribe")
FLAGS = [
    *(f"--served-model-name={name}" for name in NAMES),
    # A stand-in never stops by itself, and these clients cannot set our limits.
    *("--max-new-tokens", "48", "--max-speech-tokens", str(50 * SPEECH_SECONDS + 1)),
]


@pytest.fixture(scope="module")
def port(serve, compiled):
    return serve(compiled, *FLAGS)


@pytest.fixture
def run(client, port, python):
    """Runs a scenario, which must end with no error."""

    def report_of(scenario):
        result = python(Path(__file__).with_name(f"with_{client}.py"), scenario, port)
        report = json.loads(result.stdout)
        assert (report["errors"], result.returncode) == ([], 0)
        assert not any(reply["is_silent"] for reply in report["heard"])
        return report

    return report_of


def test_a_caller_is_greeted_answered_and_can_interrupt(run, client):
    report = run("conversation")

    def events(kind):
        return [event for event in report["events"] if event["type"] == kind]

    greeting, interrupted, last = (reply["seconds"] for reply in report["heard"])
    assert (greeting, last) == pytest.approx((SPEECH_SECONDS, SPEECH_SECONDS), abs=0.04)  # a player's frame
    assert interrupted < SPEECH_SECONDS / 2
    turns = [event["item_id"] for event in events("input_audio_buffer.committed")]
    assert len(turns) == 2
    assert [
        each["item_id"] for each in events("conversation.item.input_audio_transcription.completed")
    ] == turns
    items = [event["item"] for event in events("response.output_item.added")]
    if client == "pipecat":  # the example forces one call
        assert items.pop(0)["name"] == "hours"
    replies = [item["id"] for item in items]
    assert len(replies) == 3
    assert [event["item_id"] for event in events("conversation.item.truncated")] == [replies[1]]
    # LiveKit may cancel a reply that the server has just stopped, and expects this error then.
    assert {event["error"]["code"] for event in events("error")} <= {"response_cancel_not_active"}


def test_a_forced_call_is_run_and_its_long_result_is_answered(run):
    report = run("function_call")
    items = [event["item"] for event in report["events"] if event["type"] == "conversation.item.done"]
    call = next(item for item in items if item["type"] == "function_call")
    (result,) = (item for item in items if item["type"] == "function_call_output")
    assert (call["name"], result["call_id"]) == ("tide", call["call_id"])
    assert "6:15" in result["output"] and "The result is cut here" in result["output"]
    assert any("does not fit" in text for event in report["events"] for text in event.get("warnings", ()))
    assert (items[-1]["role"], len(report["heard"])) == ("assistant", 1)


def test_a_cameras_frames_become_the_turns_video(run):
    events = run("video")["events"]
    *_, done = (event["response"] for event in events if event["type"] == "response.done")
    # A pair of frames takes 140 tokens. As pictures, all of them would take at most 60.
    assert done["usage"]["input_token_details"]["image_tokens"] >= 140


def test_speech_is_transcribed_as_it_comes(run):
    first, second = run("transcription")["transcripts"]
    assert first and second and first != second


def test_text_is_spoken(run):
    (speech,) = run("speech")["heard"]
    assert speech["seconds"] == pytest.approx(SPEECH_SECONDS, abs=0.1)  # MP3 pads its ends
