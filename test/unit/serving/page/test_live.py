"""The Live button against a scripted socket, which lets a test set the order of events."""

import re

import pytest
from playwright.sync_api import expect

from support.media import write_picture, write_wav
from support.page import ENDLESS_REPLY, MODELS, answer_once, attach, button, events, exchange, reply, say
from support.page_socket import RELEASED, TRANSCRIPTION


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


def test_limits_and_endings_are_told_in_plain_words(tab, script):
    alert, jargon = tab.get_by_role("alert"), "Compile with a larger max_model_len."
    script.start()
    for code in ("context_length_exceeded", "limit_exceeded"):
        script.send("input_audio_buffer.speech_started", item_id=code)
        expect(alert).to_be_hidden()
        script.send("error", error={"code": code, "message": jargon})
        expect(alert).to_have_text("That was too long for the model. Say it in shorter parts.")
    for code, words in [
        ("session_idle", "nobody spoke"),
        ("session_expired", "the longest that this server allows"),
        ("server_stopping", "the server is stopping"),
        ("too_many_sessions", "no room for another call"),
    ]:
        script.send("error", error={"code": code, "message": jargon})
        script.socket.close()
        expect(button(tab, "Live")).to_be_visible()
        expect(alert).to_contain_text(words)
        expect(tab.locator("[aria-busy=true]")).to_have_count(0)
        script.start()


def test_each_warning_shows_once_under_its_turn_in_plain_words(tab, script, tmp_path):
    scaled = (
        "The image at item.content[0] was scaled down to 28x28 pixels, not 56x56, to fit the largest vision "
        "bucket of 1,024 patches. Compile a larger one to keep the detail."
    )
    cut = (
        "Words may be missing: the speech reached max_speech_tokens, which is 100, or 2 s. Give a higher one."
    )
    attach(tab, write_picture(tmp_path / "a_b.png"))
    exchange(tab, "", "Seen")
    script.start()
    picture = {"id": script.got("conversation.item.create")[0].item.id}
    for change in ("added", "done"):
        script.send(f"conversation.item.{change}", item=picture, warnings=[scaled])
    script.user_speaks("a")
    script.transcribe("a", "Look", warnings=["It was very quiet."])
    script.answer("a", "Seen", 0.01)
    script.send("response.done", response={"id": "a", "status": "completed"}, warnings=[scaled, cut])
    script.send("session.updated", warnings=["Something else."])
    expect(tab.locator("#notices")).to_have_text("Something else.")
    expect(tab.locator(".user .warning")).to_have_text(
        [
            "The image “a_b.png” was scaled down to 28x28 pixels, the most that this server takes.",
            "It was very quiet.",
        ]
    )
    expect(tab.locator(".reply .warning")).to_have_text(
        "Words may be missing: the speech reached its limit of 2 s."
    )


def test_a_sound_that_is_playing_stops_when_live_starts(tab, script, tmp_path):
    attach(tab, write_wav(tmp_path / "a.wav"))
    exchange(tab, "Listen", "Heard")
    sound = tab.locator(".user audio")
    sound.evaluate("(sound) => { sound.loop = true; return sound.play(); }")
    script.start()
    assert sound.evaluate("(sound) => sound.paused")


def test_no_button_takes_anothers_place(tab, script):
    def places():
        boxes = "(all) => all.map((each) => [each.id, each.getBoundingClientRect().toJSON()])"
        return dict(tab.locator("footer button:visible").evaluate_all(boxes))

    def overlap(one, other):
        sides = [("left", "right"), ("top", "bottom")]
        return all(one[low] < other[high] and other[low] < one[high] for low, high in sides)

    for width in (320, 390, 1280):
        tab.set_viewport_size({"width": width, "height": 700})
        idle = places()
        tab.evaluate(ENDLESS_REPLY, "")
        say(tab, "Draft")
        expect(button(tab, "Stop")).to_be_visible()
        replying = places()
        assert replying == idle | {"stop": replying["stop"]}
        script.start()
        call = places()
        assert set(call) == {"camera", "screen", "end"}
        assert not any(overlap(one, other) for one in call.values() for other in replying.values())
        button(tab, "End").dblclick()
        expect(tab.get_by_label("Message")).to_have_value("Draft")

    tab.set_viewport_size({"width": 390, "height": 700})
    live = button(tab, "Live").bounding_box()
    for _ in range(2):  # as two taps, which the browser does not count as a double click
        tab.mouse.click(live["x"] + live["width"] / 2, live["y"] + live["height"] / 2)
        expect(tab.get_by_role("status")).to_have_text("Listening")
    assert set(tab.evaluate("tracks.map((track) => track.kind)")) == {"audio"}
