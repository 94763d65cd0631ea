"""The camera and the shared screen, against a scripted server."""

import base64
import io

import pytest
from PIL import Image
from playwright.sync_api import expect

from support.page_socket import RELEASED


@pytest.fixture(scope="module")
def browser_flags():
    return ["--use-fake-ui-for-media-stream"]  # it chooses a screen


def frame_sent(script, count):
    """The id, the size and the detail of the page's frame with this number."""
    item = script.got("conversation.item.create", count)[count - 1].item
    image = Image.open(io.BytesIO(base64.b64decode(item.content[0].image_url.split(",")[1])))
    return item.id, image.size, item.content[0].detail


def test_the_camera_gives_two_frames_a_second_and_all_fits_a_phone(tab, script):
    tab.set_viewport_size({"width": 320, "height": 640})
    script.start()
    assert script.got("session.update")[0].session.audio.input.turn_detection.type == "semantic_vad"
    camera = tab.get_by_role("button", name="Camera")
    camera.press("Space")
    assert frame_sent(script, 3)[1:] == ((392, 294), "auto")
    seconds, moments = 0, []
    for event in script.received:
        seconds += len(base64.b64decode(event.get("audio", ""))) / 48000
        moments += [2 * seconds] * (event["type"] == "conversation.item.create")
    assert moments == pytest.approx(sorted({round(each) for each in moments}), abs=0.25)
    for control in (camera, tab.locator("#screen"), tab.locator("#end"), tab.get_by_role("status")):
        expect(control).to_be_in_viewport(ratio=1)
    assert camera.bounding_box()["y"] == tab.locator("#end").bounding_box()["y"]

    camera.press("Space")
    assert tab.evaluate("tracks.map((track) => track.readyState)") == ["live", "ended"]
    camera.press("Space")
    expect(camera).to_have_attribute("aria-pressed", "true")
    tab.get_by_role("button", name="End").click()
    assert tab.evaluate(RELEASED)


def test_a_turn_shows_the_frames_that_the_model_has(tab, script):
    script.start()
    tab.get_by_role("button", name="Camera").click()
    frame_sent(script, 4)
    tab.get_by_role("button", name="Camera").click()
    script.wait_for("input_audio_buffer.append", len(script.got("input_audio_buffer.append")) + 30)
    unused, *seen = (event.item.id for event in script.got("conversation.item.create"))
    script.send("conversation.item.deleted", item_id=unused)
    script.user_speaks("a")
    script.transcribe("a", "Look.")
    expect(tab.locator(".user img")).to_have_count(len(seen))
    expect(tab.get_by_text("Seen as a video")).to_be_visible()

    for each in seen:
        script.send("conversation.item.deleted", item_id=each)
    expect(tab.get_by_text("forgotten what it saw")).to_be_visible()
    expect(tab.locator(".user img, .forgotten")).to_have_count(0)


def test_a_screen_takes_the_cameras_place_and_has_more_detail(tab, script):
    script.start()
    camera, screen = (tab.get_by_role("button", name=name) for name in ("Camera", "Screen"))
    screen.click()
    _, size, detail = frame_sent(script, 1)
    assert (max(size), detail) == (1024, "high")
    camera.click()
    expect(screen).to_have_attribute("aria-pressed", "false")
    expect(tab.get_by_label("Your camera")).to_have_js_property("readyState", 4)
    assert tab.evaluate("tracks.map((track) => track.readyState)") == ["live", "ended", "live"]
