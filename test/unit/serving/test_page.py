"""The page, in Chromium with a fake microphone, against a real server."""

import base64
import json
import re
import shutil

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from support.media import write_picture, write_video, write_wav
from support.serving import MODEL, running_server

CHAT = "**/v1/chat/completions"
# A random stand-in never stops by itself.
CAPS = {"max_tokens": 6, "max_speech_tokens": 30, "speech_quality": "fast"}
FLAGS = [
    "--use-fake-device-for-media-stream",
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
WATCH_SOUND = """
window.played = []; window.stopped = 0;
const node = AudioBufferSourceNode.prototype, { start, stop } = node;
node.start = function (when) {
  played.push({ when, seconds: this.buffer.duration, first: this.buffer.getChannelData(0)[0] });
  start.call(this, when);
};
node.stop = function () { stopped++; stop.call(this); };
"""
DROP = """(files) => {
  const dataTransfer = new DataTransfer();
  for (const [name, type, data] of files) {
    const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
    dataTransfer.items.add(new File([bytes], name, { type }));
  }
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""
# Playwright can answer a request only in one piece, so this stands for a reply that is still arriving.
ENDLESS_REPLY = """(events) => {
  const real = fetch;
  window.fetch = async (url, { signal }) => {
    window.fetch = real;
    window.signal = signal;
    return new Response(new ReadableStream({ start(stream) {
      const bytes = new TextEncoder().encode(events);
      for (let at = 0; at < bytes.length; at += 9973) stream.enqueue(bytes.slice(at, at + 9973));
      signal.onabort = () => stream.error(signal.reason);
    } }));
  };
}"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH.")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def tab(browser):
    """`tab.sent` lists its chat requests. A script error or a breach of the policy fails the test."""
    with browser.new_context(permissions=["microphone"]) as context:
        tab, faults = context.new_page(), []
        tab.sent = []

        def capped(route):
            tab.sent.append(route.request.post_data_json)
            route.continue_(post_data=json.dumps(tab.sent[-1] | CAPS))

        tab.route(CHAT, capped)
        tab.add_init_script(WATCH_SOUND)
        tab.on("pageerror", lambda error: faults.append(error))
        tab.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield tab
        assert not faults


@pytest.fixture
def page(tab, server):
    tab.goto(server.url)
    expect(tab.locator("#model")).to_have_text(MODEL)
    tab.get_by_label("Voice").select_option("Text only")
    return tab


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def reply(page, number=1):
    turn = page.locator(".reply[aria-busy=false]").nth(number - 1)
    expect(turn.or_(page.get_by_role("alert")).first).to_be_visible()
    assert page.locator("#error").text_content() == ""
    return turn.locator(".text").text_content()


def events(*deltas, end="data: [DONE]\n\n", **extra):
    chunks = [{"choices": [{"delta": delta}], **extra} for delta in deltas]
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + end


def speech(frames, level=0):
    return {"audio": {"data": base64.b64encode(np.full(frames, level, "<i2").tobytes()).decode()}}


def answer_once(page, body, status=200):
    page.route(CHAT, lambda route: route.fulfill(status=status, body=body), times=1)


def test_only_the_pages_files_are_served_and_under_a_strict_policy(server):
    for path, kind in [("/", "text/html"), ("/page/main.js", "text/javascript")]:
        headers = httpx.get(server.url + path).headers
        assert headers["content-type"].startswith(kind)
        assert headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
    assert httpx.get(f"{server.url}/page/..%2Fapp.py").status_code == 404


def test_typed_turns_get_the_servers_replies_and_are_kept_until_a_new_chat(page, server):
    say(page, "Hello")
    first = reply(page)
    direct = server.client().chat.completions.create(
        model=MODEL, messages=page.sent[0]["messages"], extra_body=CAPS
    )
    assert first == direct.choices[0].message.content
    say(page, "More")
    reply(page, 2)
    assert page.sent[1]["messages"][:2] == [
        *page.sent[0]["messages"],
        {"role": "assistant", "content": first},
    ]
    page.get_by_role("button", name="New chat").click()
    say(page, "Afresh")
    reply(page)
    assert page.sent[2]["messages"] == [{"role": "user", "content": [{"type": "text", "text": "Afresh"}]}]


def test_dropped_files_are_sent_and_other_kinds_are_refused_by_name(page, tmp_path):
    files = []
    for write, name, kind in [
        (write_picture, "a.png", "image/png"),
        (write_wav, "b.wav", "audio/wav"),
        (write_video, "c.mp4", "video/mp4"),
    ]:
        write(tmp_path / name)
        files.append([name, kind, base64.b64encode((tmp_path / name).read_bytes()).decode()])
    page.evaluate(DROP, [*files, ["extra.png", "image/png", ""], ["notes.pdf", "application/pdf", ""]])
    expect(page.get_by_role("alert")).to_contain_text("not notes.pdf")
    page.get_by_label("Remove extra.png").click()
    page.keyboard.press("Enter")
    reply(page)
    parts = page.sent[0]["messages"][0]["content"]
    assert [part["type"] for part in parts] == ["image_url", "audio_url", "video_url"]
    assert [part[part["type"]]["url"].split(",")[1] for part in parts] == [data for *_, data in files]
    assert page.sent[0]["use_audio_in_video"] is True


def test_hold_to_talk_by_mouse_and_by_keyboard(page):
    talk = page.locator("#talk")
    talk.hover()
    for number, (device, key) in enumerate([(page.mouse, []), (page.keyboard, ["Space"])], 1):
        talk.focus()
        device.down(*key)
        expect(talk).to_have_text("Listening…")
        page.wait_for_timeout(700)  # the recording's length
        device.up(*key)
        reply(page, number)
        assert [part["type"] for part in page.sent[-1]["messages"][-1]["content"]] == ["audio_url"]


def test_the_chosen_voice_speaks_and_the_time_to_first_audio_shows(page, server):
    assert page.locator("option").all_text_contents() == [*server.service.info.voices, "Text only"]
    page.get_by_label("Voice").select_option("Ethan")
    say(page, "Speak")
    assert reply(page)
    assert page.sent[0]["audio"] == {"voice": "Ethan", "format": "pcm16"}
    expect(page.get_by_text(re.compile(r"First audio after \d+\.\d\d s"))).to_have_count(1)
    expect(page.locator("#stop")).to_be_hidden()
    assert page.evaluate("played.length > 0 && stopped == 0")


def test_chunks_play_back_to_back_and_stop_ends_both_text_and_speech(page):
    page.get_by_label("Voice").select_option("Ethan")
    chunks = [speech(480_001, -16384), speech(777, 8192), speech(2400), {"audio": {"transcript": "So far"}}]
    page.evaluate(ENDLESS_REPLY, events(*chunks, end=""))
    say(page, "Speak")
    expect(page.locator(".reply .text")).to_have_text("So far")
    played = page.evaluate("played")
    assert [chunk["first"] for chunk in played] == [-0.5, 0.25, 0]
    assert np.diff([chunk["when"] * 24000 for chunk in played]) == pytest.approx([480_001, 777], abs=1e-3)
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_text("Stopped")).to_be_visible()
    assert page.evaluate("[signal.aborted, stopped]") == [True, 3]
    assert reply(page) == "So far"

    page.evaluate(ENDLESS_REPLY, "")
    say(page, "Too soon")
    page.keyboard.press("Escape")
    expect(page.get_by_label("Message")).to_have_value("Too soon")


def test_a_failed_turn_is_explained_and_loses_nothing(page):
    page.locator("#files").set_input_files({"name": "bad.png", "mimeType": "image/png", "buffer": b"no"})
    say(page, "Keep me")

    def fails_with(words):
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(page.get_by_label("Message")).to_have_value("Keep me")
        expect(page.get_by_label("Remove bad.png")).to_be_visible()
        expect(page.locator(".turn")).to_have_count(0)

    fails_with("image")
    for body, status, words in [
        (events({"content": "Half"}, end=""), 200, "connection broke"),
        (
            events({"content": "Half"}, end='data: {"error": {"message": "No engine."}}\n\n'),
            200,
            "No engine.",
        ),
        ("<html>Bad gateway", 502, "status 502"),
    ]:
        answer_once(page, body, status)
        page.keyboard.press("Enter")
        fails_with(words)
    page.route(CHAT, lambda route: route.abort(), times=1)
    page.keyboard.press("Enter")
    fails_with("cannot be reached")
    page.get_by_label("Remove bad.png").click()
    page.keyboard.press("Enter")
    reply(page)
    assert page.sent[-1]["messages"] == [{"role": "user", "content": [{"type": "text", "text": "Keep me"}]}]


def test_text_and_warnings_stay_text_and_fit_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 640})
    markup = "<b>bold</b> &amp; <img src=x> " + "w" * 200
    answer_once(page, events({"content": markup}, warnings=["<i>Careful</i>"]))
    say(page, markup)
    assert reply(page) == markup
    expect(page.locator(".warning")).to_have_text("<i>Careful</i>")
    assert page.locator("#log :is(b, i, img)").count() == 0
    overflows = "(nodes) => nodes.filter((node) => node.scrollWidth > node.clientWidth).length"
    assert page.locator("html, header, main, footer").evaluate_all(overflows) == 0
    expect(page.locator("#send")).to_be_in_viewport(ratio=1)


def test_the_key_is_asked_for(tab, compiled):
    with running_server(compiled, api_key="sésame") as locked:
        tab.goto(locked.url)
        key = tab.get_by_label("API key")
        expect(key).to_be_focused()
        key.fill("wrong")
        key.press("Enter")
        expect(tab.get_by_role("alert")).to_contain_text("did not accept that key")
        key.fill("sésame")
        key.press("Enter")
        expect(key).to_be_hidden()
        tab.get_by_label("Voice").select_option("Text only")
        say(tab, "Hello")
        assert reply(tab)
