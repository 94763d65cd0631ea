"""How the page draws a reply's text."""

import html
import re

import httpx
from playwright.sync_api import expect

from support.page import ENDLESS_REPLY, answer_once, events, reply, say

HTML_OF = """async (texts) => {
  const { Markdown } = await import("/page/markdown.js");
  return Promise.all(texts.map(async (text) => {
    const markdown = new Markdown();
    markdown.write(text);
    await markdown.parse();
    return markdown.node.innerHTML;
  }));
}"""
MARKDOWN = "**/page/markdown"
DRAWN = {
    "One\ntwo\n\nThree": "<p>One\ntwo</p><p>Three</p>",
    "# A *b*\n---": "<h2>A <em>b</em></h2><hr>",
    "**a *b* c** ~~d~~ `*e*`": "<p><strong>a <em>b</em> c</strong> <del>d</del> <code>*e*</code></p>",
    "***a***": "<p><em><strong>a</strong></em></p>",
    "2*3*4, a * b * c, snake_case_name, **open": "<p>2*3*4, a * b * c, snake_case_name, **open</p>",
    "**注意。**这是": "<p><strong>注意。</strong>这是</p>",
    r"\*a\* \(x\) C:\_b\#c \\host": r"<p>\*a\* \(x\) C:\_b\#c \\host</p>",
    "(https://a.test/b_c_(d)). main.py ftp://a.test": (
        '<p>(<a href="https://a.test/b_c_(d)">https://a.test/b_c_(d)</a>). main.py ftp://a.test</p>'
    ),
    "见https://a.test/b。好": '<p>见<a href="https://a.test/b">https://a.test/b</a>。好</p>',
    "me@example.com": '<p><a href="mailto:me@example.com">me@example.com</a></p>',
    "[1]: notes &lt;": "<p>[1]: notes &amp;lt;</p>",
    "So:\n\n3. a\n   - b\n\n4. c\n\nEnd": (
        '<p>So:</p><ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol><p>End</p>'
    ),
    "- a\n  ```\n  x\n\n   y\n  ```": "<ul><li><p>a</p><pre><code>x\n\n y</code></pre></li></ul>",
    "```html\n<b>**a**\n# still open": "<pre><code>&lt;b&gt;**a**\n# still open</code></pre>",
    "> a\n> - b": "<blockquote><p>a</p><ul><li><p>b</p></li></ul></blockquote>",
    "a | b\n--|-:\n`c\\|d` | 1": (
        '<table><thead><tr><th>a</th><th class="right">b</th></tr></thead>'
        '<tbody><tr><td><code>c|d</code></td><td class="right">1</td></tr></tbody></table>'
    ),
    "[a](javascript:void(0)) [b](/health)": "<p>[a](javascript:void(0)) [b](/health)</p>",
}
AS_WRITTEN = [
    "x**2 + y**2, __init__",
    "f[a[0]]()",
    "![a](data:image/png;base64,AA) <javascript:b>",
    ">" * 5000,
    "a | b\n-|-\n1 | 2 | 3",  # a table would drop the third cell
    "|a" * 200 + "\n" + "|-" * 200 + "\nb" * 200,  # and this one would be padded to 40,000
    "**a** " * 11_000,
]
DRAWN |= {text: f"<p>{html.escape(text)}</p>" for text in AS_WRITTEN}


def test_each_form_of_markdown(page):
    usual = r' (dir="auto"|tabindex="0"|class=""|title="[^"]*" target="_blank" rel="noreferrer")'
    assert [re.sub(usual, "", drawn) for drawn in page.evaluate(HTML_OF, [*DRAWN])] == [*DRAWN.values()]


def test_the_server_parses_a_limited_text_for_its_own_page(server):
    url = f"{server.url}/page/markdown"
    assert httpx.post(url, content=b"a" * 2**16).json() == {"blocks": [["p", {"dir": "auto"}, "a" * 2**16]]}
    assert httpx.post(url, content=b"a" * (2**16 + 1)).status_code == 413
    assert httpx.post(url, content=b"a", headers={"Origin": "http://other.test"}).status_code == 403
    assert httpx.post(url, content=b"*" * 9000 + b"\xff" + b"*" * 9000).status_code == 200


def test_text_never_waits_for_the_parser_and_is_formatted_while_it_arrives(page):
    page.evaluate(ENDLESS_REPLY, events({"content": "- **One**\n- Tw"}, end=""))
    say(page, "Go")
    expect(page.locator(".reply strong")).to_have_text("One")
    page.route(MARKDOWN, lambda route: route.abort())
    rest = events({"content": "o **more**"})
    page.evaluate("(rest) => stream.enqueue(new TextEncoder().encode(rest))", rest)
    reply(page)
    expect(page.locator(".reply li")).to_have_text(["One", "Two **more**"])


def test_a_streamed_reply_is_rendered_loads_nothing_and_is_sent_back_as_written(page, server):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    text = f"- one\n- two\n\n| Name |\n|---|\n| Duck |\n\n```\nx = 1\n```\n![A duck]({server.url}/duck.png)"
    answer_once(page, events(*({"content": character} for character in text)))
    say(page, "**Mine**")
    reply(page)
    expect(page.locator(".reply").get_by_role("listitem")).to_have_text(["one", "two"])
    expect(page.get_by_role("cell", name="Duck")).to_be_visible()
    expect(page.locator("pre:visible")).to_have_text("x = 1")
    expect(page.get_by_role("link", name="A duck")).to_have_attribute("href", f"{server.url}/duck.png")
    expect(page.locator(".user")).to_have_text("**Mine**")
    say(page, "More")
    reply(page, 2)
    assert page.sent[-1]["messages"][1]["content"] == text
    assert set(urls) - {f"{server.url}/health"} == {
        f"{server.url}/v1/chat/completions",
        f"{server.url}/page/markdown",
    }


def test_text_and_warnings_stay_text_and_fit_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 640})
    markup = "<b>bold</b> &amp; <img src=x> " + "w" * 200
    wide = f"\n```\n{'w' * 200}\n```\n|{'w' * 200}|\n|-|"
    answer_once(page, events({"content": markup + wide}, warnings=["<i>Careful</i>"]))
    say(page, markup)
    assert reply(page).startswith(markup)
    expect(page.locator(".warning")).to_have_text("<i>Careful</i>")
    assert page.locator("#log :is(b, i, img)").count() == 0
    overflows = "(nodes) => nodes.filter((node) => node.scrollWidth > node.clientWidth).length"
    assert page.locator("html, header, main, footer").evaluate_all(overflows) == 0
    expect(page.locator("#send")).to_be_in_viewport(ratio=1)
