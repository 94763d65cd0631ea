"""A scripted server's end of the page's socket, which lets a test set the order of events."""

import base64
import json

import pytest
from openai.types.realtime import RealtimeClientEvent
from playwright.sync_api import expect
from pydantic import TypeAdapter

CLIENT_EVENT = TypeAdapter(RealtimeClientEvent)
RELEASED = "() => tracks.length && tracks.every((track) => track.readyState === 'ended')"
TRANSCRIPTION = "conversation.item.input_audio_transcription"


class Script:
    """The server's end of the page's socket."""

    def __init__(self, page):
        self.page, self.received, self.refusing = page, [], False
        page.route_web_socket("**/v1/realtime", self._accept)

    def _accept(self, socket):
        self.socket = socket
        if self.refusing:
            return socket.close()
        socket.on_message(self._receive)
        socket.on_close(lambda code, reason: self.received.append({"type": "closed"}))
        self.send("session.created")

    def _receive(self, text):
        self.received.append(event := json.loads(text))
        if event["type"] == "conversation.item.create":
            self.send("conversation.item.added", item={"id": event["item"]["id"]})

    def start(self):
        self.page.get_by_role("button", name="Live").press("Enter")
        expect(self.page.get_by_role("status")).to_have_text("Listening")

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def got(self, kind, count=1):
        """Waits for `count` events of a kind, and returns all of them, checked against OpenAI's types."""
        return [CLIENT_EVENT.validate_python(event) for event in self.wait_for(kind, count)]

    def wait_for(self, kind, count=1):
        """The same, unchecked. The socket's end counts as an event of the kind `closed`."""
        for _ in range(3000):
            if len(found := [event for event in self.received if event["type"] == kind]) >= count:
                return found
            self.page.wait_for_timeout(20)
        pytest.fail(f"The page sent fewer than {count} of {kind}.")

    def user_speaks(self, item, end_ms=100):
        self.send("input_audio_buffer.speech_started", item_id=item)
        self.send("input_audio_buffer.speech_stopped", item_id=item, audio_end_ms=end_ms)
        self.send("input_audio_buffer.committed", item_id=item)

    def transcribe(self, item, text, **fields):
        self.send(f"{TRANSCRIPTION}.completed", item_id=item, transcript=text, **fields)

    def answer(self, name, text, seconds):
        self.send("response.created", response={"id": name})
        self.go_on(name, text, seconds)

    def go_on(self, name, text, seconds):
        sound = base64.b64encode(bytes(2 * round(24000 * seconds))).decode()
        ids = {"response_id": name, "item_id": f"item_{name}"}
        self.send("response.output_audio_transcript.delta", delta=text, **ids)
        self.send("response.output_audio.delta", delta=sound, **ids)

    def finish(self, name, status="completed", **fields):
        self.send("response.done", response={"id": name, "status": status, **fields})
