"""How the page is served, and how it gets through to the server."""

import httpx
from playwright.sync_api import expect

from support.page import refuse_once, reply, say
from support.serving import MODEL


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


def test_an_error_clears_when_the_server_is_ready_again(page, server, monkeypatch):
    alert = page.get_by_role("alert")
    with monkeypatch.context() as patch:
        patch.setattr(server.service, "state", "loading")
        say(page, "Hello")
        expect(alert).to_contain_text("still loading")
    expect(alert).to_be_hidden()

    page.route("**/v1/**", lambda route: route.abort())
    page.keyboard.press("Enter")
    expect(page.locator("#model")).to_have_text("Not connected")
    expect(alert).to_contain_text("cannot be reached")
    page.unroute("**/v1/**")
    expect(alert).to_be_hidden()
    expect(page.locator("#model")).to_have_text(MODEL)
    expect(page.get_by_label("Voice")).to_have_value("")
    expect(page.get_by_label("Message")).to_have_value("Hello")
