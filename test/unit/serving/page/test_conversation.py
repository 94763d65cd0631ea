"""Turns at the page: sending, hearing, stopping and failing."""

import base64
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from support.page import (
    CAPS,
    CHAT,
    ENDLESS_REPLY,
    MODELS,
    answer_once,
    button,
    events,
    exchange,
    refuse_once,
    reply,
    said,
    say,
    texts,
)
from support.serving import MODEL


def speech(frames, level=0):
    return {"audio": {"data": base64.b64encode(np.full(frames, level, "<i2").tobytes()).decode()}}


def test_typed_turns_get_the_servers_replies_and_are_kept_until_a_new_chat(page, server):
    say(page, "Hello")
    assert reply(page)
    direct = server.client().chat.completions.create(
        model=MODEL, messages=page.sent[0]["messages"], extra_body=CAPS
    )
    first = direct.choices[0].message.content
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


def test_messages_sent_before_a_reply_all_stay_and_are_all_sent(page):
    for text in ("One", "Two"):
        page.evaluate(ENDLESS_REPLY, "")
        say(page, text)
        page.wait_for_function("() => window.signal?.aborted === false")
    say(page, "Three")
    reply(page)
    expect(page.locator(".user:visible")).to_have_text(["One", "Two", "Three"])
    expect(page.locator(".reply")).to_have_count(1)
    expect(page.get_by_label("Message")).to_have_value("")
    expect(page.locator("#stop")).to_be_hidden()
    assert texts(page.sent[-1]) == ["One", "Two", "Three"]


def test_unanswered_messages_all_go_back_into_the_box_on_a_failure(page):
    page.evaluate(ENDLESS_REPLY, "")
    say(page, "One")
    page.wait_for_function("() => window.signal")
    refuse_once(page, 429, "queue_full", "The queue is full.")
    say(page, "Two")
    expect(page.get_by_role("alert")).to_have_text("The queue is full.")
    expect(page.get_by_label("Message")).to_have_value("One\nTwo")
    expect(page.locator(".turn")).to_have_count(0)


def test_a_turn_that_fails_before_any_text_is_explained_and_loses_nothing(page):
    page.route(MODELS, lambda route: None)  # never answered, so no error is cleared as out of date
    page.get_by_label("Message").fill("Keep me")
    for answer, words in [
        (lambda route: route.fulfill(body=events({"role": "assistant"}, end="")), "connection broke"),
        (lambda route: route.fulfill(body='data: {"error": {"message": "No engine."}}\n\n'), "No engine."),
        (lambda route: route.fulfill(status=502, body="<html>Bad gateway"), "status 502"),
        (lambda route: route.abort(), "cannot be reached"),
    ]:
        page.route(CHAT, answer, times=1)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(page.get_by_label("Message")).to_have_value("Keep me")
        expect(page.locator(".turn")).to_have_count(0)
    page.keyboard.press("Enter")
    reply(page)
    assert texts(page.sent[-1]) == ["Keep me"]


def test_the_text_of_an_interrupted_reply_stays(page):
    page.evaluate(ENDLESS_REPLY, events({"content": "Half"}, end=""))
    say(page, "One")
    expect(page.get_by_text("Half")).to_be_visible()
    page.evaluate("stream.error(new TypeError('network error'))")
    expect(page.get_by_text("Interrupted. The connection broke")).to_be_visible()
    answer_once(page, events({"content": "Part"}, end='data: {"error": {"message": "It stops."}}\n\n'))
    say(page, "Two")
    expect(page.get_by_text("Interrupted. It stops.")).to_be_visible()
    expect(page.locator(".text:visible")).to_have_text(["One", "Half", "Two", "Part"])
    say(page, "Go on")
    reply(page, 3)
    assert [turn["content"] for turn in page.sent[-1]["messages"][1::2]] == ["Half", "Part"]


def test_an_empty_reply_gets_a_note_and_the_chat_goes_on(page):
    answer_once(page, events({"content": ""}))
    say(page, "Hello")
    expect(page.get_by_text("The model gave an empty reply")).to_be_visible()
    say(page, "Again")
    assert reply(page, 2)


def test_a_full_conversation_offers_a_new_chat_that_keeps_the_message(page, server):
    say(page, "7 " * server.service.info.max_model_len)
    expect(page.get_by_role("alert")).to_contain_text("This message is too long for the model.")
    expect(page.get_by_role("button", name="Start a new chat")).to_have_count(0)

    answer_once(page, events({"content": "7 " * server.service.info.max_model_len}))
    say(page, "Count")
    reply(page)
    say(page, "More")
    expect(page.get_by_role("alert")).to_contain_text("This conversation has no room")
    expect(page.get_by_role("alert")).not_to_contain_text("max_model_len")
    page.get_by_role("button", name="Start a new chat").click()
    expect(page.get_by_role("alert")).to_be_hidden()
    page.keyboard.press("Enter")
    reply(page)
    assert texts(page.sent[-1]) == ["More"]


def test_a_message_that_is_too_long_by_itself_is_blamed_and_the_chat_is_not(page, server):
    exchange(page, "Hello", "Hi")
    for repeats in (1, 100):  # the server counts the first, and refuses to count the second
        say(page, "7 " * server.service.info.max_model_len * repeats)
        expect(page.get_by_role("alert")).to_have_text(re.compile("^This message is too long.*files.$"))
        expect(page.locator(".text")).to_have_text(["Hello", "Hi"])


def test_a_full_chat_goes_on_without_its_oldest_turns(page, server):
    long = "7" * server.service.info.max_model_len
    for question, answer in [("One", "1"), ("Two", "2"), ("Three", long), ("Four", "4")]:
        exchange(page, question, answer)
    say(page, "More")
    button(page, "Forget the oldest turns").click()
    reply(page, 5)
    assert said(page.sent[-1]) == ["Four", "4", "More"]
    expect(page.locator(".forgotten .text")).to_have_text(["One", "1", "Two", "2", "Three", long])
    expect(page.get_by_text("Forgotten: the model no longer sees this")).to_have_count(6)


def test_a_new_chat_can_be_undone_until_it_has_a_reply(page):
    undo = button(page, "Bring back the last chat")
    expect(undo).to_be_hidden()
    exchange(page, "Hello", "Hi")
    button(page, "New chat").dblclick()
    refuse_once(page, 429, "queue_full", "The queue is full.")
    say(page, "In vain")
    expect(page.get_by_role("alert")).to_be_visible()
    page.reload()
    undo.click()
    page.keyboard.press("Enter")
    reply(page, 2)
    assert said(page.sent[-1]) == ["Hello", "Hi", "In vain"]

    button(page, "New chat").click()
    exchange(page, "Afresh", "Yes")
    button(page, "New chat").click()
    undo.click()
    expect(page.locator(".text")).to_have_text(["Afresh", "Yes"])
