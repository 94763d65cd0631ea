"""Steps at the page, and replies to give it in place of the server's."""

import json

from playwright.sync_api import expect

CHAT = "**/v1/chat/completions"
# A random stand-in never stops by itself.
CAPS = {"max_tokens": 6, "max_speech_tokens": 30, "speech_quality": "fast"}
MODELS = "**/v1/models"
# Playwright can answer a request only in one piece, so this stands for a reply that is still arriving.
ENDLESS_REPLY = """(events) => {
  const real = fetch;
  window.fetch = async (url, options) => {
    if (url !== "v1/chat/completions") return real(url, options);
    const { signal } = options;
    window.fetch = real;
    window.signal = signal;
    return new Response(new ReadableStream({ start(stream) {
      const bytes = new TextEncoder().encode(events);
      for (let at = 0; at < bytes.length; at += 9973) stream.enqueue(bytes.slice(at, at + 9973));
      signal.onabort = () => stream.error(signal.reason);
      window.stream = stream;
    } }));
  };
}"""
STORED_FILES = """() => new Promise((resolve) => {
  indexedDB.open("qwen25-omni").onsuccess = ({ target: { result } }) => {
    result.transaction("files").objectStore("files").getAll().onsuccess = ({ target }) => {
      result.close();
      resolve(target.result.map((file) => JSON.stringify(file) + new TextDecoder().decode(file.bytes)));
    };
  };
})"""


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


def answer_once(page, body, status=200):
    page.route(CHAT, lambda route: route.fulfill(status=status, body=body), times=1)


def refuse_once(page, status, code, message):
    answer_once(page, json.dumps({"error": {"code": code, "message": message}}), status)


def attach(page, *paths):
    page.locator("#files").set_input_files(paths)


def texts(request):
    """The text of each user's turn in a request."""
    return [turn["content"][-1]["text"] for turn in request["messages"] if turn["role"] == "user"]


def said(request):
    """The text of each turn in a request. A file stands as its part's type."""
    contents = [turn["content"] for turn in request["messages"]]
    return [
        each if isinstance(each, str) else " + ".join(part.get("text", part["type"]) for part in each)
        for each in contents
    ]


def exchange(page, question, answer):
    """Asks, and gives the page this answer."""
    number = page.locator(".reply").count() + 1
    answer_once(page, events({"content": answer}))
    say(page, question)
    reply(page, number)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def stored_files(page, *names):
    """Waits until the browser holds one record for each name, for all its tabs. Returns them as text."""
    for _ in range(3000):
        if len(stored := page.evaluate(STORED_FILES)) == len(names):
            break
        page.wait_for_timeout(20)
    assert len(stored) == len(names)
    return stored
