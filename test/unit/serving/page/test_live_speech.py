"""The Live button against the real server, with a fake microphone that repeats a spoken question."""

import json

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect

from support.page import reply, say, texts
from support.realtime import RATE, SHORT, of_type, silence, spoken, text_of

pytestmark = pytest.mark.slow

# It records the events and caps the replies. It also mutes the microphone after each turn, so that the next
# comes when the test is ready, however busy the machine is.
WATCH_SOCKET = """
window.received = [];
window.WebSocket = class extends WebSocket {
  constructor(...given) {
    super(...given);
    window.socket = this;
    this.addEventListener("message", ({ data }) => {
      received.push(JSON.parse(data));
      if (received.at(-1).type.endsWith("speech_stopped")) tracks[0].enabled = false;
    });
  }
  send(text) {
    const event = JSON.parse(text);
    if (event.session) Object.assign(event.session, caps);
    super.send(JSON.stringify(event));
  }
};
"""


@pytest.fixture(scope="module")
def browser_flags(tmp_path_factory):
    path = tmp_path_factory.mktemp("microphone") / "question.wav"
    soundfile.write(path, np.concatenate([silence(1), spoken("What do you see here?"), silence(5)]), RATE)
    return [f"--use-file-for-fake-audio-capture={path}"]


def open_page(tab, server, **caps):
    tab.add_init_script(f"window.caps = {json.dumps(SHORT | caps)}; {WATCH_SOCKET}")
    tab.goto(server.url)


def speak_again(tab):
    tab.evaluate("tracks[0].enabled = true")


def received(tab, kind, count=1):
    """Waits for `count` events of a kind, and returns all of them. An error fails the test."""
    enough = """([kind, count]) => received.some(({ type }) => type === "error")
        || received.filter(({ type }) => type === kind).length >= count"""
    tab.wait_for_function(enough, arg=[kind, count], timeout=120_000)
    events = tab.evaluate("received")
    assert of_type(events, "error") == []
    return of_type(events, kind)


def test_two_spoken_turns_get_spoken_replies_and_the_second_sees_the_camera(tab, server):
    open_page(tab, server)
    tab.get_by_label("Voice").select_option("Ethan")
    tab.get_by_role("button", name="Live").click()
    received(tab, "conversation.item.input_audio_transcription.completed")
    tab.get_by_role("button", name="Camera").click()
    expect(tab.get_by_label("Your camera")).to_have_js_property("readyState", 4)
    expect(tab.get_by_role("status")).to_have_text("Listening")
    speak_again(tab)
    heard = received(tab, "conversation.item.input_audio_transcription.completed", 2)
    first, second = [event["response"] for event in received(tab, "response.done", 2)]

    assert second["audio"]["output"]["voice"] == "Ethan"
    assert first["usage"]["input_token_details"]["image_tokens"] == 0
    pairs, rest = divmod(second["usage"]["input_token_details"]["image_tokens"], 140)
    assert pairs and not rest
    assert pairs <= tab.locator(".user img").count() <= 2 * pairs
    assert (
        tab.locator(".turn").evaluate_all("(all) => all.map((turn) => turn.ariaLabel)")
        == ["You", "Reply"] * 2
    )
    assert tab.locator(".user .text").all_text_contents() == [event["transcript"].strip() for event in heard]
    expect(tab.locator(".reply .text:not(:empty)")).to_have_count(2)
    expect(tab.get_by_text("s after you finished")).to_have_count(2)


def test_speaking_over_a_reply_cuts_it_where_it_was_heard(tab, server):
    open_page(tab, server, max_speech_tokens=3000, speech_quality="live")
    tab.get_by_role("button", name="Live").click()
    received(tab, "response.output_audio.delta")
    tab.wait_for_timeout(300)  # some of it is heard
    speak_again(tab)
    [cut] = received(tab, "conversation.item.truncated")
    expect(tab.get_by_text("Interrupted after")).to_be_visible()
    sound = [
        each for each in received(tab, "response.output_audio.delta") if each["item_id"] == cut["item_id"]
    ]
    assert 0 < cut["audio_end_ms"] <= sum(len(each["delta"]) for each in sound) * 3 / 4 / 48
    received(tab, "response.created", 2)
    tab.get_by_role("button", name="End").click()
    tab.wait_for_function("() => socket.readyState === WebSocket.CLOSED")


def test_the_question_is_transcribed_after_end_is_pressed_during_its_reply(tab, server):
    open_page(tab, server, max_speech_tokens=3000, speech_quality="live")
    tab.get_by_role("button", name="Live").click()
    received(tab, "response.output_audio.delta")
    tab.get_by_role("button", name="End").click()
    tab.get_by_label("Voice").select_option("Text only")
    say(tab, "More")
    reply(tab, 2)
    [heard] = of_type(tab.evaluate("received"), "conversation.item.input_audio_transcription.completed")
    assert texts(tab.sent[-1]) == [heard["transcript"].strip(), "More"]


def test_a_typed_chat_goes_on_live_with_written_replies_and_then_typed_again(tab, server):
    open_page(tab, server)
    tab.get_by_label("Voice").select_option("Text only")
    say(tab, "Hello")
    reply(tab)
    tab.get_by_role("button", name="Live").click()
    received(tab, "response.output_text.done")
    items = [event["item"] for event in received(tab, "conversation.item.added", 4)]
    assert [item["role"] for item in items] == ["user", "assistant"] * 2
    assert items[0]["content"][0]["text"] == "Hello"
    tab.keyboard.press("Escape")
    say(tab, "More")
    assert reply(tab, 3)
    assert tab.sent[-1]["messages"][-2]["content"] == text_of(tab.evaluate("received"))
    assert tab.evaluate("played") == []


def test_the_key_opens_the_socket_and_stays_out_of_its_url(tab, locked):
    open_page(tab, locked)
    tab.get_by_label("API key").fill("sésame")
    tab.get_by_role("button", name="Live").click()
    received(tab, "response.output_audio.delta")
    url = f"{locked.url.replace('http', 'ws')}/v1/realtime"
    assert tab.evaluate("[socket.url, socket.protocol]") == [url, "realtime"]
