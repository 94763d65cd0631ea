"""The Live button against a scripted socket, which lets a test set the order of events."""

import base64
import io
import json
import re

import pytest
from openai.types.realtime import RealtimeClientEvent
from PIL import Image
from playwright.sync_api import expect
from pydantic import TypeAdapter

from support.page import MODELS, answer_once, events, reply, say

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
        socket.on_message(lambda text: self.received.append(json.loads(text)))
        self.send("session.created")

    def start(self):
        self.page.get_by_role("button", name="Live").press("Enter")
        expect(self.page.get_by_role("status")).to_have_text("Listening")

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def got(self, kind, count=1):
        """Waits for `count` events of a kind, and returns all of them, checked against OpenAI's types."""
        for _ in range(3000):
            if len(found := [event for event in self.received if event["type"] == kind]) >= count:
                return [CLIENT_EVENT.validate_python(event) for event in found]
            self.page.wait_for_timeout(20)
        pytest.fail(f"The page sent fewer than {count} of {kind}.")

    def user_speaks(self, item, end_ms=100):
        self.send("input_audio_buffer.speech_started", item_id=item)
        self.send("input_audio_buffer.speech_stopped", item_id=item, audio_end_ms=end_ms)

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


@pytest.fixture
def script(tab, server):
    script = Script(tab)
    tab.goto(server.url)
    tab.get_by_label("Voice").select_option("Ethan")
    return script


def test_turns_keep_their_order_and_their_text_passes_to_and_from_the_typed_chat(tab, script):
    answer_once(tab, events({"content": "Hi"}))
    say(tab, "Typed")
    reply(tab)
    script.start()
    session = script.got("session.update")[0].session
    assert session.audio.output.voice == "Ethan"
    assert session.audio.input.transcription is not None
    assert [event.item.content[0].text for event in script.got("conversation.item.create", 2)] == [
        "Typed",
        "Hi",
    ]
    assert tab.evaluate("tracks[0].getSettings().echoCancellation") is True

    script.got("input_audio_buffer.append", 16)  # half a second has passed
    for name, end_ms in [("a", 100), ("b", 400)]:
        script.user_speaks(name, end_ms)
        expect(tab.get_by_role("status")).to_have_text("Thinking…")
        script.answer(name, f"Reply {name}", 0.05)
        script.finish(name)
        expect(tab.get_by_role("status")).to_have_text("Listening")
    script.send(f"{TRANSCRIPTION}.completed", item_id="b", transcript="<b>Second</b>")
    script.send(f"{TRANSCRIPTION}.completed", item_id="a", transcript="First")
    said = ["Typed", "Hi", "First", "Reply a", "<b>Second</b>", "Reply b"]
    expect(tab.locator(".text")).to_have_text(said)

    notes = tab.get_by_text("First sound").all_text_contents()
    waits = [float(re.search(r"\d+\.\d+", note)[0]) for note in notes]
    starts = tab.evaluate("played.map((chunk) => chunk.when + chunk.latency)")
    assert waits[0] >= 0.5
    assert waits[1] - waits[0] == pytest.approx(starts[1] - starts[0] - 0.3, abs=0.03)

    tab.keyboard.press("Escape")
    expect(tab.get_by_role("button", name="Live")).to_be_focused()
    assert tab.evaluate(RELEASED)
    assert script.got("conversation.item.truncate", 0) == []
    tab.get_by_label("Voice").select_option("Text only")
    say(tab, "More")
    reply(tab, 4)
    contents = [turn["content"] for turn in tab.sent[-1]["messages"]]
    assert [each if isinstance(each, str) else each[0]["text"] for each in contents] == [*said, "More"]


def test_speech_silences_a_reply_and_truncates_it_to_what_was_played(tab, script):
    script.start()
    script.user_speaks("a")
    script.answer("a", "One", 0.1)
    expect(tab.get_by_role("status")).to_have_text("The model is speaking")
    tab.wait_for_function("() => audio.currentTime > played[0].when + 0.3")  # a gap in the sound
    script.go_on("a", " two", 30)
    tab.wait_for_function("() => audio.currentTime > played[1]?.when + 0.2")
    second = tab.evaluate("audio.suspend().then(() => audio.currentTime - played[1].when)")  # stops the clock
    script.send("input_audio_buffer.speech_started", item_id="b")
    script.go_on("a", " late", 1)
    script.finish("a", "cancelled")
    script.send(f"{TRANSCRIPTION}.failed", item_id="a")
    expect(tab.get_by_text("Spoken, with no transcript")).to_be_visible()

    [cut] = script.got("conversation.item.truncate")
    assert (cut.item_id, cut.audio_end_ms) == ("item_a", pytest.approx(100 + 1000 * second, abs=1.5))
    assert tab.evaluate("[played.length, stopped]") == [2, 1]
    expect(tab.get_by_role("status")).to_have_text("You are speaking")
    expect(tab.locator(".reply .text")).to_have_text("One two")
    expect(tab.get_by_text("Interrupted after")).to_be_visible()


@pytest.mark.slow
def test_the_camera_gives_one_small_frame_as_speech_starts_and_all_fits_a_phone(tab, script):
    tab.set_viewport_size({"width": 320, "height": 640})
    script.start()
    camera = tab.get_by_role("button", name="Camera")
    camera.press("Space")
    expect(tab.get_by_label("Your camera")).to_have_js_property("readyState", 4)
    script.send("input_audio_buffer.speech_started", item_id="a")
    url = script.got("conversation.item.create")[0].item.content[0].image_url
    assert Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).size == (336, 252)
    expect(tab.locator(".user img")).to_have_js_property("naturalWidth", 336)
    for control in (camera, tab.locator("#end"), tab.get_by_role("status")):
        expect(control).to_be_in_viewport(ratio=1)

    camera.press("Space")
    assert tab.evaluate("tracks.map((track) => track.readyState)") == ["live", "ended"]
    script.user_speaks("b")
    expect(tab.get_by_role("status")).to_have_text("Thinking…")
    camera.press("Space")
    expect(camera).to_have_attribute("aria-pressed", "true")
    tab.get_by_role("button", name="End").click()
    assert tab.evaluate(RELEASED)
    assert len(script.got("conversation.item.create")) == 1


def test_an_error_is_shown_and_a_lost_or_refused_socket_ends_the_call(tab, script):
    alert, live = tab.get_by_role("alert"), tab.get_by_role("button", name="Live")
    script.start()
    script.send("error", error={"message": "<i>Bad</i> frame."})
    expect(alert).to_have_text("<i>Bad</i> frame.")
    script.user_speaks("a")
    expect(alert).to_be_hidden()
    script.send("error", error={"message": "The turn is too long."})
    expect(alert).to_be_visible()
    expect(tab.get_by_role("status")).to_have_text("Listening")
    script.user_speaks("b")
    script.send("response.created", response={"id": "a"})
    script.finish("a", "failed", status_details={"error": {"message": "The queue is full."}})
    expect(alert).to_have_text("The reply failed. The queue is full.")
    expect(tab.get_by_role("status")).to_have_text("Listening")
    script.socket.close()
    expect(alert).to_contain_text("connection to the server was lost")

    script.start()
    script.send("error", error={"message": "Idle for too long."})
    script.socket.close()
    expect(live).to_be_visible()
    expect(alert).to_have_text("Idle for too long.")

    script.refusing = True
    live.click()
    expect(alert).to_contain_text("refused a live conversation")
    tab.route(MODELS, lambda route: route.fulfill(status=401))
    live.click()
    expect(tab.get_by_label("API key")).to_be_focused()
    assert tab.evaluate(RELEASED)


@pytest.mark.slow
def test_a_blocked_device_and_an_insecure_page_are_explained(tab, script):
    alert, live = tab.get_by_role("alert"), tab.get_by_role("button", name="Live")
    tab.context.clear_permissions()
    tab.context.grant_permissions(["microphone"])
    script.start()
    tab.get_by_role("button", name="Camera").click()
    expect(alert).to_contain_text("The camera is blocked")

    tab.context.clear_permissions()
    expect(alert).to_contain_text("The microphone was disconnected")
    tab.context.grant_permissions([])
    live.click()
    expect(alert).to_contain_text("The microphone is blocked")
    tab.evaluate("delete Navigator.prototype.mediaDevices")  # as on a plain HTTP page
    live.click()
    expect(alert).to_contain_text("only to localhost or HTTPS")
