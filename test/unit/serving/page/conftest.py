"""The page, in Chromium with a fake microphone, against a real server."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from qwen25_omni_neuron.serving.realtime import voice_activity
from support.chromium import chromium
from support.page import CAPS, CHAT
from support.page_socket import Script
from support.serving import MODEL, running_server

WATCH_SOUND = """
window.played = []; window.stopped = 0;
const node = AudioBufferSourceNode.prototype, { start, stop } = node;
node.start = function (when) {
  window.audio = this.context;
  const [seconds, first] = [this.buffer.duration, this.buffer.getChannelData(0)[0]];
  played.push({ when, seconds, first, latency: audio.outputLatency });
  start.call(this, when);
};
node.stop = function () { stopped++; stop.call(this); };
"""
WATCH_DEVICES = """
window.tracks = [];
for (const name of navigator.mediaDevices ? ["getUserMedia", "getDisplayMedia"] : []) {
  const open = navigator.mediaDevices[name].bind(navigator.mediaDevices);
  navigator.mediaDevices[name] = async (constraints) => {
    const stream = await open(constraints);
    tracks.push(...stream.getTracks());
    return stream;
  };
}
"""


@pytest.fixture(scope="module")
def browser_flags():
    return []


@pytest.fixture(autouse=True)
def deaf_server(browser_flags, monkeypatch):
    """Without a file the fake microphone beeps, which the detector now and then takes for speech."""
    if not any("fake-audio-capture" in flag for flag in browser_flags):
        monkeypatch.setattr(voice_activity.VoiceActivity, "_chance", lambda *_: 0.0)


@pytest.fixture(scope="module")
def browser(server, browser_flags):
    """The server comes first, because it cannot load once Playwright's event loop holds this thread."""
    expect.set_options(timeout=60_000)
    with chromium(*browser_flags) as launched:
        yield launched


@pytest.fixture
def locked(compiled):
    """A server with a key. It loads on another thread, because Playwright's event loop holds this one."""
    with ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        yield thread.submit(stack.enter_context, running_server(compiled, api_key="sésame")).result()


@pytest.fixture
def tab(browser):
    """`tab.sent` lists its chat requests. A script error or a breach of the policy fails the test."""
    with browser.new_context(permissions=["microphone", "camera"]) as context:
        tab, faults = context.new_page(), []
        tab.sent = []

        def capped(route):
            tab.sent.append(route.request.post_data_json)
            route.continue_(post_data=json.dumps(tab.sent[-1] | CAPS))

        tab.route(CHAT, capped)
        tab.add_init_script(WATCH_SOUND + WATCH_DEVICES)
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


@pytest.fixture
def script(tab, server):
    script = Script(tab)
    tab.goto(server.url)
    tab.get_by_label("Voice").select_option("Ethan")
    return script
