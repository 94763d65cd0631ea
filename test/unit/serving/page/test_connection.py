"""How the page is served, and how it gets through to the server."""

import httpx
import pytest
from playwright.sync_api import expect

from support.page import CHAT, exchange, refuse_once, reply, say
from support.page_socket import Script
from support.serving import MODEL

RETRY_MS = 2000


def test_only_the_pages_files_are_served_and_under_a_strict_policy(server):
    for path, kind in [("/", "text/html"), ("/page/main.js", "text/javascript")]:
        headers = httpx.get(server.url + path).headers
        assert headers["content-type"].startswith(kind)
        assert headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
    assert httpx.get(f"{server.url}/page/..%2Fapp.py").status_code == 404


def test_the_key_is_asked_for_and_send_uses_it_and_keeps_the_voice(tab, locked):
    tab.goto(locked.url)
    key = tab.get_by_label("API key")
    expect(key).to_be_focused()
    key.fill("wrong")
    key.press("Enter")
    expect(tab.get_by_role("alert")).to_contain_text("did not accept that key")
    key.fill("sésame")
    key.press("Enter")
    expect(key).to_be_hidden()
    expect(tab.get_by_role("alert")).to_be_hidden()

    tab.get_by_label("Voice").select_option("Ethan")
    refuse_once(tab, 401, "invalid_api_key", "Wrong key.")  # as after a restart with another key
    say(tab, "Hello")
    key.fill("wrong")
    key.press("Enter")
    expect(tab.locator("#model")).to_have_text("Not connected")
    key.fill("sésame")
    tab.get_by_role("button", name="Send").click()
    assert reply(tab)
    expect(key).to_be_hidden()
    assert tab.sent[-1]["audio"]["voice"] == "Ethan"

    exchange(tab, "More", "**Bold**")
    tab.reload()
    expect(key).to_be_focused()
    expect(key).to_have_value("")
    expect(tab.locator(".text").last).to_have_text("**Bold**")
    stored = tab.evaluate("JSON.stringify([sessionStorage, localStorage, document.cookie, history.state])")
    assert "Bold" in stored
    assert "sésame" not in stored
    assert httpx.post(f"{locked.url}/page/markdown", content="**Bold**").status_code == 401
    key.fill("sésame")
    key.press("Enter")
    expect(tab.locator(".text strong").last).to_have_text("Bold")
    expect(tab.get_by_label("Voice")).to_have_value("Ethan")


def test_an_error_clears_when_the_server_is_ready_again(page, server, monkeypatch):
    page.clock.install()
    alert = page.get_by_role("alert")
    with monkeypatch.context() as patch:
        patch.setattr(server.service.lifecycle, "state", "loading")
        say(page, "Hello")
        expect(alert).to_contain_text("still loading")
    page.clock.fast_forward(RETRY_MS)
    expect(alert).to_be_hidden()

    page.route("**/v1/**", lambda route: route.abort())
    page.keyboard.press("Enter")
    expect(alert).to_be_visible()
    page.clock.fast_forward(RETRY_MS)
    expect(page.locator("#model")).to_have_text("Not connected")
    expect(alert).to_contain_text("cannot be reached")
    page.unroute("**/v1/**")
    page.clock.fast_forward(RETRY_MS)
    expect(alert).to_be_hidden()
    expect(page.locator("#model")).to_have_text(MODEL)
    expect(page.get_by_label("Voice")).to_have_value("")
    expect(page.get_by_label("Message")).to_have_value("Hello")


def test_a_frozen_server_is_reported_in_a_call_and_in_a_chat_until_it_answers(tab, server):
    def pass_time_until(is_reached):
        for _ in range(600):
            if is_reached():
                return
            tab.clock.fast_forward(1000)
            tab.wait_for_timeout(20)  # lets a request through
        pytest.fail("The page never changed.")

    tab.clock.install()
    script, notice = Script(tab), tab.get_by_text("The server does not answer")
    tab.goto(server.url)
    script.start()
    tab.route("**/health", lambda route: None)
    pass_time_until(notice.is_visible)
    expect(tab.get_by_role("status")).to_have_text("Waiting for the server…")
    tab.route("**/health", lambda route: route.fulfill(status=503))  # one that is stopping still answers
    pass_time_until(notice.is_hidden)
    expect(tab.get_by_role("status")).to_have_text("Listening")
    assert {event["type"] for event in script.received} <= {"session.update", "input_audio_buffer.append"}

    tab.keyboard.press("Escape")
    for url in ("**/health", CHAT):
        tab.route(url, lambda route: None)
    say(tab, "Hello")
    pass_time_until(notice.is_visible)
    tab.keyboard.press("Escape")
    pass_time_until(notice.is_hidden)
    expect(tab.get_by_label("Message")).to_have_value("Hello")
