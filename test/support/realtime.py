"""Real speech, and the official client on a Realtime session, with every event checked against its types."""

import base64
import io
import json
import shutil
import subprocess
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
import soundfile
import soxr
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from support.serving import MODEL

RATE = 24000
# A random stand-in never stops by itself. Its speech is short enough for one block and a bit.
SHORT = {"max_output_tokens": 5, "max_speech_tokens": 15, "speech_quality": "fast", "seed": 1}
PUSH_TO_TALK = {"input": {"turn_detection": None}}
_EVENT = TypeAdapter(RealtimeServerEvent)


@cache
def spoken(text, rate=RATE):
    """espeak-ng's speech as int16, with no silence at either end."""
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed. `make browser` installs it.")
    wav = subprocess.run(
        ["espeak-ng", "--stdout"], input=text.encode(), capture_output=True, check=True
    ).stdout
    samples, own_rate = soundfile.read(io.BytesIO(wav), dtype="float32")
    return (soxr.resample(np.trim_zeros(samples), own_rate, rate) * 25000).astype("<i2")


def silence(seconds, rate=RATE):
    return np.zeros(round(seconds * rate), "<i2")


def b64(data):
    return base64.b64encode(bytes(data)).decode()


def of_type(events, kind):
    return [event for event in events if event["type"] == kind]


def sound_of(events):
    return b"".join(
        base64.b64decode(each["delta"]) for each in of_type(events, "response.output_audio.delta")
    )


def text_of(events):
    kinds = ("response.output_audio_transcript.delta", "response.output_text.delta")
    return "".join(event["delta"] for event in events if event["type"] in kinds)


class Call:
    """One session. Events are plain dicts."""

    def __init__(self, connection):
        self.connection, self.log = connection, []

    def send(self, kind, /, **fields):
        self.connection.send({"type": kind, **fields})

    def receive(self):
        # The client's own `recv` accepts events with fields missing, and can wait for ever.
        event = json.loads(self.connection._connection.recv(timeout=120))
        _EVENT.validate_python(event, strict=True)
        self.log.append(event)
        return event

    def until(self, kind):
        """The events up to the next of this type. Any other error fails the test."""
        events = [self.receive()]
        while events[-1]["type"] != kind:
            assert events[-1]["type"] != "error", events[-1]
            events.append(self.receive())
        return events

    def sync(self):
        """The events that came before the server had dealt with all that was sent."""
        self.send("conversation.item.retrieve", item_id="no such item")
        *events, last = self.until("error")
        assert last["error"]["code"] == "item_retrieve_invalid_item_id", last
        return events

    def update(self, **session):
        self.send("session.update", session={"type": "realtime", **session})
        return self.until("session.updated")[-1]["session"]

    def play(self, *sounds, piece=4800):
        """Appends the sounds, `piece` bytes at a time, as fast as they go."""
        data = b"".join(map(bytes, sounds))
        for start in range(0, len(data), piece):
            self.send("input_audio_buffer.append", audio=b64(data[start : start + piece]))

    def write(self, text, role="user", **fields):
        part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
        return self.add({"role": role, "content": [part]}, **fields)

    def add(self, item, **fields):
        self.send("conversation.item.create", item={"type": "message", **item}, **fields)
        return self.until("conversation.item.done")[-1]["item"]

    def retrieve(self, item_id):
        self.send("conversation.item.retrieve", item_id=item_id)
        return self.until("conversation.item.retrieved")[-1]["item"]

    def respond(self, **response):
        self.send("response.create", response=response)
        return self.until("response.done")


@contextmanager
def realtime_call(server, api_key="none", **session):
    with server.client(api_key).realtime.connect(model=MODEL) as connection:
        call = Call(connection)
        call.until("session.created")
        call.update(**SHORT | session)
        yield call
