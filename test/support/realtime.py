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
from support.spying import held_engine, wait_until

RATE = 24000
# A random stand-in never stops by itself. Its speech is short enough for one block and a bit.
SHORT = {"max_output_tokens": 5, "max_speech_tokens": 15, "speech_quality": "fast", "seed": 1}
PUSH_TO_TALK = {"input": {"turn_detection": None}}
DETECT_ONLY = {"input": {"turn_detection": {"type": "server_vad", "create_response": False}}}
TEXT = {"output_modalities": ["text"], "audio": PUSH_TO_TALK}
ENDLESS = {"max_output_tokens": 200, "max_speech_tokens": 4000}  # a test ends long before such a reply does
STARTED, STOPPED = (f"input_audio_buffer.speech_{name}" for name in ("started", "stopped"))
COMMITTED = "input_audio_buffer.committed"
TRANSCRIBED = "conversation.item.input_audio_transcription.completed"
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

    def receive(self, timeout=120):
        # The client's own `recv` accepts events with fields missing, and can wait for ever.
        event = json.loads(self.connection._connection.recv(timeout))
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

    def commit(self, *sounds):
        """Appends the sounds as one turn, and returns the event of its item."""
        self.play(*sounds, piece=10**6)
        self.send("input_audio_buffer.commit")
        return self.until("conversation.item.done")[-1]

    def refusal(self, kind, /, **fields):
        """The error that an event gets."""
        self.send(kind, **fields)
        return self.until("error")[-1]["error"]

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


@contextmanager
def held_reply(server, call):
    """Starts a reply that cannot end before the block does."""
    with held_engine(server.service) as (calls, reached):
        call.write("Hello")
        call.send("response.create", response={"output_modalities": ["text"]})
        wait_until(reached.is_set)
        yield calls


def roles(messages):
    return [message["role"] for message in messages]


def times(events):
    starts, ends = of_type(events, STARTED), of_type(events, STOPPED)
    return [(start["audio_start_ms"], end["audio_end_ms"]) for start, end in zip(starts, ends, strict=True)]


def clip_of(call, events):
    (committed,) = of_type(events, "input_audio_buffer.committed")
    return base64.b64decode(call.retrieve(committed["item_id"])["content"][0]["audio"])


def as_wav(clip):
    soundfile.write(wav := io.BytesIO(), np.frombuffer(clip, "<i2"), RATE, format="wav")
    return wav.getvalue()
