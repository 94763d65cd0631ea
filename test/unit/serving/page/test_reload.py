"""What a tab keeps across a reload, and how it clears up."""

import time

from playwright.sync_api import expect

from support.media import write_picture, write_wav
from support.page import ENDLESS_REPLY, attach, button, events, exchange, reply, said, say, stored_files
from support.serving import MODEL

SPOIL = """() => addEventListener("pagehide", () => {
  sessionStorage.setItem(sessionStorage.key(0), '{"state": "{}"}');
  Storage.prototype.setItem = Storage.prototype.removeItem = () => {};
})"""
FULL = "IDBObjectStore.prototype.put = () => { throw new DOMException('Full', 'QuotaExceededError'); }; 0"


def test_a_reload_keeps_the_chat_the_draft_their_files_and_the_voice(page, tmp_path):
    attach(page, write_picture(tmp_path / "sent.png"))
    say(page, "Look")
    reply(page)
    page.evaluate(ENDLESS_REPLY, events({"content": "**Half**"}, end=""))
    say(page, "Go on")
    expect(page.locator(".reply strong").last).to_have_text("Half")
    attach(page, write_wav(tmp_path / "draft.wav"))
    stored_files(page, "draft.wav", "sent.png")
    for path in ("sent.png", "draft.wav"):
        (tmp_path / path).unlink()
    page.get_by_label("Message").fill("Draft")
    page.reload()

    expect(page.get_by_label("Message")).to_have_value("Draft")
    expect(page.get_by_label("Remove draft.wav")).to_be_visible()
    expect(page.get_by_label("Voice")).to_be_visible()
    expect(page.get_by_label("Voice")).to_have_value("")
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 112)
    expect(page.locator(".reply strong").last).to_have_text("Half")
    expect(page.locator(".reply").last).to_contain_text("Interrupted")
    button(page, "Send").click()
    reply(page, 3)
    assert page.sent[-1]["messages"][0] == page.sent[0]["messages"][0]
    assert said(page.sent[-1])[2:] == ["Go on", "**Half**", "audio_url + Draft"]

    page.evaluate(ENDLESS_REPLY, "")
    say(page, "Unanswered")
    expect(page.locator(".reply")).to_have_count(4)
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("Unanswered")
    expect(page.locator(".turn")).to_have_count(6)
    stored_files(page, "draft.wav", "sent.png")  # with no second copy
    button(page, "New chat").click()
    exchange(page, "Afresh", "Yes")
    stored_files(page)


def test_tabs_share_nothing_and_a_closed_tabs_files_go_after_a_day(page, server, tmp_path):
    attach(page, write_picture(tmp_path / "a.png"))
    page.get_by_label("Message").fill("Mine")
    stored_files(page, "a.png")
    other = page.context.new_page()
    other.goto(server.url)
    expect(other.locator("#model")).to_have_text(MODEL)
    exchange(other, "Other", "Yes")
    expect(other.locator(".turn")).to_have_text(["Other", "Yes"])

    with page.expect_popup() as opened:  # it starts with a copy of sessionStorage, as a duplicated tab does
        page.evaluate("void open(location.href)")
    expect(opened.value.get_by_label("Remove a.png")).to_be_visible()
    stored_files(page, "a.png", "a.png")
    opened.value.get_by_label("Remove a.png").click()
    stored_files(page, "a.png")
    page.reload()
    expect(page.locator("#attachments img")).to_have_js_property("naturalWidth", 112)
    expect(page.get_by_label("Message")).to_have_value("Mine")

    page.close()
    other.clock.set_fixed_time(time.time() + 25 * 3600)
    other.reload()
    stored_files(other)
    expect(other.locator(".turn")).to_have_text(["Other", "Yes"])


def test_stored_files_cannot_be_read_without_their_tab(page, tmp_path):
    attach(page, write_wav(tmp_path / "private.wav"))
    (stored,) = stored_files(page, "private.wav")
    assert len(stored) > 16000 and "WAVEfmt" not in stored and "private" not in stored


def test_storage_that_is_full_or_turned_off_is_reported_and_so_is_what_was_lost(page, tmp_path):
    notices = page.locator("#notices")
    page.evaluate(FULL)
    attach(page, write_picture(tmp_path / "sent.png"))
    expect(notices).to_contain_text("a reload would lose this chat's files")
    exchange(page, "Look", "Seen")
    attach(page, write_picture(tmp_path / "draft.png"))
    page.reload()
    expect(notices).to_have_text("“draft.png” was lost in the reload. Attach it again.")
    expect(page.locator(".user .warning")).to_contain_text("“sent.png” was lost in a reload")

    page.evaluate(SPOIL)
    page.reload()
    expect(notices).to_contain_text("could not be restored")

    page.add_init_script("""for (const name of ["sessionStorage", "indexedDB"]) {
      Object.defineProperty(window, name, { get() { throw new DOMException("Off", "SecurityError"); } });
    }""")
    page.reload()
    expect(notices).to_contain_text("a reload would lose this chat.")
    exchange(page, "Still", "Works")
    expect(page.locator(".text")).to_have_text(["Still", "Works"])
