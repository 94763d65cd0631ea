"""Pictures, sound, video and recordings at the page."""

import base64
import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path

from playwright.sync_api import expect

from support.media import write_picture, write_video, write_wav
from support.page import ENDLESS_REPLY, answer_once, attach, events, reply, say

MAKE_MEDIA = Path(__file__).parents[4] / "examples" / "make_media.py"
DROP = """(files) => {
  const dataTransfer = new DataTransfer();
  for (const [name, type, data] of files) {
    const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
    dataTransfer.items.add(new File([bytes], name, { type }));
  }
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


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
    assert "use_audio_in_video" not in page.sent[0]  # which would make a long video's sound an error


def test_each_load_of_the_page_has_a_scope_of_its_own_in_the_cache(page):
    for number in (1, 2):
        say(page, "Hi")
        reply(page, number)
    page.reload()
    say(page, "Hi")
    reply(page, 3)
    first, second, reloaded = (request["prompt_cache_key"] for request in page.sent)
    assert first == second != reloaded


def test_sent_media_is_shown_and_the_sample_video_plays(page, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["make_media", str(tmp_path)])
    runpy.run_path(str(MAKE_MEDIA), run_name="__main__")
    attach(page, *(tmp_path / name for name in ("picture.png", "sound.wav", "video.mp4")))
    say(page, "What are these?")
    reply(page)
    for tag, name, value in [
        ("img", "naturalWidth", 224),
        ("audio", "duration", 2),
        ("video", "videoWidth", 224),
    ]:
        expect(page.locator(f".user {tag}")).to_be_visible()
        expect(page.locator(f".user {tag}")).to_have_js_property(name, value)
    page.locator(".user video").evaluate("(video) => { video.playbackRate = 8; video.play(); }")
    expect(page.locator(".user video")).to_have_js_property("ended", True)


def test_media_that_the_browser_cannot_show_is_named(page, tmp_path):
    # Browsers decode neither TIFF nor MPEG-4 part 2, though they do play the second video's sound.
    paths = [
        write_picture(tmp_path / "scan.tiff"),
        write_video(tmp_path / "silent.mp4"),
        write_video(tmp_path / "loud.mp4", sound_seconds=2),
    ]
    answer_once(page, events({"content": "Seen"}))
    attach(page, *paths)
    say(page, "")
    expect(page.locator(".user .file:visible")).to_have_text([path.name for path in paths])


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
        expect(page.locator(".user audio:visible")).to_have_count(number)
        assert [part["type"] for part in page.sent[-1]["messages"][-1]["content"]] == ["audio_url"]


def test_escape_cancels_a_recording_and_keeps_the_unanswered_message(page):
    page.evaluate(ENDLESS_REPLY, "")
    say(page, "Typed")
    page.wait_for_function("() => window.signal")
    talk = page.locator("#talk")
    talk.hover()
    page.mouse.down()
    expect(talk).to_have_text("Listening…")
    page.wait_for_timeout(400)  # long enough to be sent
    page.keyboard.press("Escape")
    expect(talk).to_have_text("Hold to talk")
    page.mouse.up()
    page.get_by_role("button", name="Send").click()
    reply(page)
    assert [request["messages"] for request in page.sent] == [
        [{"role": "user", "content": [{"type": "text", "text": "Typed"}]}]
    ]


def test_a_bad_file_is_named_until_it_is_removed(page, tmp_path):
    say(page, "Hello")
    reply(page)
    (tmp_path / "bad.png").write_bytes(b"no")
    attach(page, write_picture(tmp_path / "a.png"), tmp_path / "bad.png", write_picture(tmp_path / "c.png"))
    say(page, "Keep me")
    alert = page.get_by_role("alert")
    expect(alert).to_contain_text("image “bad.png”")
    expect(alert).not_to_contain_text("messages[")
    expect(page.get_by_label("Message")).to_have_value("Keep me")
    expect(page.locator("#attachments .problem")).to_have_text(["", "Cannot be used", ""])
    page.get_by_label("Remove c.png").click()
    expect(alert).to_be_visible()
    page.get_by_label("Remove bad.png").click()
    expect(alert).to_be_hidden()
    page.keyboard.press("Enter")
    reply(page, 2)
    assert [part["type"] for part in page.sent[-1]["messages"][-1]["content"]] == ["image_url", "text"]


def test_attachments_have_thumbnails_and_a_double_click_removes_only_one(page, tmp_path):
    (tmp_path / "bad.png").write_bytes(b"no")
    pictures = [write_picture(tmp_path / name) for name in ("a.png", "b.png", "scan.tiff")]
    attach(page, *pictures, tmp_path / "bad.png", write_wav(tmp_path / "c.wav"))
    chips = page.get_by_label("Attachments").get_by_role("listitem")
    expect(chips.first.locator("img")).to_have_js_property("naturalWidth", 112)
    expect(chips.locator(".thumbnail")).to_have_text(["", "", "▣", "▣", "♪"])
    expect(chips.locator(".problem")).to_have_text(["", "", "", "May be damaged", ""])
    page.get_by_label("Remove a.png").dblclick()  # the next one slides under the pointer
    expect(chips).to_contain_text(["b.png", "scan.tiff", "bad.png", "c.wav"])


def test_a_large_photo_is_scaled_down_in_plain_words(page, tmp_path):
    attach(page, write_picture(tmp_path / "photo.jpg", 1600, 1200))
    say(page, "Look")
    reply(page)
    plain = r"The image “photo.jpg” was scaled down to \d+x\d+ pixels, the most that this server takes\."
    expect(page.locator(".warning", has_text="photo.jpg")).to_have_text(re.compile(f"^{plain}$"))


def test_a_warning_names_its_file_and_no_option(page, tmp_path):
    warning = "The image at messages[0].content[0] was scaled by 0.5. Compile with a larger max_model_len."
    answer_once(page, events({"content": "Seen"}, warnings=[warning]))
    attach(page, write_picture(tmp_path / "a.png"))
    say(page, "Look")
    expect(page.locator(".warning")).to_have_text("The image “a.png” was scaled by 0.5.")


def test_files_over_the_servers_limit_are_refused_before_any_upload(page, tmp_path, server, monkeypatch):
    def video(name, size):
        with (tmp_path / name).open("wb") as file:
            file.truncate(size)
        return tmp_path / name

    alert = page.get_by_role("alert")
    attach(page, video("film.mp4", 110_000_000))
    expect(alert).to_contain_text("film.mp4 (110.0 MB) was not attached: this server takes 100.7 MB")
    expect(page.get_by_label("Remove film.mp4")).to_have_count(0)

    monkeypatch.setattr(server.service, "config", replace(server.service.config, max_body_mib=1))
    page.reload()
    page.get_by_label("Voice").select_option("Text only")
    attach(page, video("a.mp4", 500_000), video("b.mp4", 500_000))
    expect(alert).to_contain_text("b.mp4 (0.5 MB) was not attached")
    answer_once(page, events({"content": "Seen"}))
    say(page, "One")
    reply(page)
    attach(page, tmp_path / "b.mp4")
    say(page, "Two")
    expect(alert.get_by_role("button", name="Start a new chat")).to_be_visible()
    assert page.sent == []
