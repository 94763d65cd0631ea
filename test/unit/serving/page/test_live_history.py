"""What passes into a live conversation and out of it, and what the model forgets on the way."""

import base64
import io
import json
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from PIL import Image
from playwright.sync_api import expect

from support.media import sound, write_picture, write_video, write_wav
from support.page import answer_once, attach, button, events, exchange, reply, said, say, stored_files
from support.page_socket import RELEASED


def go_live(page):
    """Starts a call with the real server, and returns the parts that the server took into its history."""
    sent, received = [], []

    def watch(socket):
        socket.on("framesent", lambda text: sent.append(json.loads(text)))
        socket.on("framereceived", lambda text: received.append(json.loads(text)))

    page.on("websocket", watch)
    button(page, "Live").click()
    expect(page.get_by_role("status")).to_have_text("Listening")
    added = {event["item"]["id"] for event in received if event["type"] == "conversation.item.added"}
    items = [event["item"] for event in sent if event["type"] == "conversation.item.create"]
    return [part for item in items if item["id"] in added for part in item["content"]]


def test_pictures_and_sound_carry_into_live_and_what_cannot_is_named(page, server, tmp_path):
    tone = sound(0.5, 48000)
    soundfile.write(tmp_path / "opposed.wav", np.stack([tone, -tone], axis=1), 48000)
    too_long = server.service.info.max_model_len // 2 / 25 + 1
    (tmp_path / "bad.png").write_bytes(b"no")
    (tmp_path / "odd.amr").write_bytes(b"no")
    picture = write_picture(tmp_path / "a.png")
    attach(
        page,
        picture,
        write_video(tmp_path / "b.mp4", 0.5),
        tmp_path / "opposed.wav",
        write_wav(tmp_path / "long.wav", too_long, 8000),
        tmp_path / "bad.png",
        tmp_path / "odd.amr",
    )
    exchange(page, "Look", "Seen")

    image, clip, question, answer = go_live(page)
    assert base64.b64decode(image["image_url"].split(",")[1]) == picture.read_bytes()
    samples = np.frombuffer(base64.b64decode(clip["audio"]), "<i2") / 2**15
    assert len(samples) == 12000
    assert samples.std() == pytest.approx(tone.std(), rel=0.05)
    assert [question["text"], answer["text"]] == ["Look", "Seen"]
    left_out = [
        "“b.mp4” was left out of Live, because a call takes no video.",
        "“long.wav” was left out of Live, because it is too long.",
        "“bad.png” was left out of Live, because the server could not use it.",
        "“odd.amr” was left out of Live, because this browser cannot read it.",
    ]
    expect(page.locator(".user .warning")).to_have_text(left_out)
    expect(page.locator("#notices p")).to_have_text(left_out)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_recording_carries_into_live(page):
    answer_once(page, events({"content": "Heard"}))
    page.locator("#talk").hover()
    page.mouse.down()
    expect(page.locator("#talk")).to_have_text("Listening…")
    page.wait_for_timeout(700)  # the recording's length
    page.mouse.up()
    reply(page)
    assert [part["type"] for part in go_live(page)] == ["input_audio", "output_text"]


def test_a_picture_that_is_too_large_for_an_event_is_scaled_down(page, server, tmp_path, monkeypatch):
    path = tmp_path / "scan.bmp"
    Image.new("RGB", (2560, 160), "red").save(path)
    attach(page, path)
    exchange(page, "Look", "Seen")
    stored_files(page, "scan.bmp")
    monkeypatch.setattr(server.service, "config", replace(server.service.config, max_body_mib=1))
    page.reload()
    expect(page.get_by_label("Voice")).to_be_visible()
    url = go_live(page)[0]["image_url"]
    assert Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).size == (2048, 128)


def test_turns_that_the_server_drops_are_marked_and_stay_forgotten(page, server):
    long = "7" * (server.service.info.max_model_len * 2 // 5)
    for question, answer in [("One", long), ("Two", long), ("Three", "3")]:
        exchange(page, question, answer)
    go_live(page)
    forgotten = page.locator(".turn", has_text="Forgotten: the model no longer sees this")
    expect(forgotten.first.locator(".text")).to_have_text("One")
    expect(page.locator("#notices")).to_contain_text("the oldest turns are forgotten")
    page.reload()
    say(page, "More")
    reply(page, 4)
    current = page.locator(".turn:not(.forgotten) .text").all_text_contents()
    assert said(page.sent[-1]) == current[:-1]
    assert current[-4:-1] == ["Three", "3", "More"]
    assert forgotten.count() == 8 - len(current) > 0


def test_a_turn_is_forgotten_with_the_last_of_its_items(tab, script, tmp_path):
    attach(tab, write_picture(tmp_path / "a.png"))
    exchange(tab, "Look", "Seen")
    script.start()
    picture, *texts = (event.item.id for event in script.got("conversation.item.create", 3))
    for name in "ab":
        script.user_speaks(name)
        script.transcribe(name, f"Question {name}")
        script.answer(name, f"Reply {name}", 0.01)
        script.finish(name)
    script.send("conversation.item.deleted", item_id=picture)
    expect(tab.locator(".user .note")).to_have_text("The model forgot part of this during a call")
    expect(tab.locator(".forgotten")).to_have_count(0)
    for item in (*texts, "a", "item_a"):
        script.send("conversation.item.deleted", item_id=item)
    expect(tab.locator(".forgotten .text")).to_have_text(["Look", "Seen", "Question a", "Reply a"])
    expect(tab.get_by_text("forgot part")).to_have_count(0)


def test_end_releases_the_microphone_at_once_and_the_next_turn_waits_for_the_transcripts(tab, script):
    script.start()
    script.user_speaks("a")
    script.answer("a", "Reply a", 30)
    script.user_speaks("b")
    script.answer("b", "Reply b", 30)
    expect(tab.locator(".reply .text")).to_have_text(["Reply a", "Reply b"])
    button(tab, "End").click()
    assert tab.evaluate(RELEASED)
    script.got("response.cancel")
    script.send("error", error={"code": "response_cancel_not_active", "message": "It had ended."})
    tab.get_by_label("Voice").select_option("Text only")
    say(tab, "More")
    expect(tab.locator(".reply")).to_have_count(3)
    script.transcribe("a", "First")
    script.transcribe("b", "Second")
    reply(tab, 3)
    assert [said(request) for request in tab.sent] == [["First", "Reply a", "Second", "Reply b", "More"]]
    script.wait_for("closed")


def test_end_in_mid_sentence_keeps_the_words_and_the_next_call_gets_them(tab, script):
    tab.clock.install(time=0)
    tab.clock.pause_at(3600)  # so the page never gives up on a transcript
    script.start()
    script.send("input_audio_buffer.speech_started", item_id="a")
    expect(tab.get_by_role("status")).to_have_text("You are speaking")
    button(tab, "End").click()
    script.got("input_audio_buffer.commit")
    script.send("input_audio_buffer.committed", item_id="a")
    script.send("conversation.item.deleted", item_id="a")  # the call is over, so the chat forgets nothing
    script.send("response.created", response={"id": "a"})  # as if the turn had just ended by itself
    script.got("response.cancel")
    button(tab, "Live").click()
    script.transcribe("a", "So far")
    assert script.got("conversation.item.create")[0].item.content[0].text == "So far"

    expect(tab.get_by_role("status")).to_have_text("Listening")
    script.send("input_audio_buffer.speech_started", item_id="b")
    expect(tab.get_by_role("status")).to_have_text("You are speaking")
    button(tab, "End").click()
    commit = script.got("input_audio_buffer.commit", 2)[-1]
    script.send("error", error={"code": "input_audio_buffer_commit_empty", "event_id": commit.event_id})
    expect(tab.get_by_text("Spoken, with no transcript")).to_be_visible()
    expect(tab.get_by_role("alert")).to_be_hidden()


def test_a_transcript_that_never_comes_is_given_up_and_said_to_be_missing(tab, script):
    tab.clock.install()
    script.start()
    script.user_speaks("a")
    expect(tab.get_by_role("status")).to_have_text("Thinking…")
    button(tab, "End").click()
    expect(tab.locator(".user")).to_have_attribute("aria-busy", "true")
    tab.clock.fast_forward(30_000)
    expect(tab.locator(".user")).to_contain_text("no transcript, so the model will not have it")
    script.wait_for("closed")
    tab.get_by_label("Voice").select_option("Text only")
    say(tab, "More")
    reply(tab)
    assert said(tab.sent[-1]) == ["More"]
