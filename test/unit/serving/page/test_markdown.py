"""How the page draws a reply's text."""

import re

from playwright.sync_api import expect

from support.page import answer_once, events, reply, say

HTML_OF = """async (texts) => {
  const { render } = await import("/page/markdown.js");
  return texts.map((text) => render(text).map((node) => node.outerHTML).join(""));
}"""
DRAWN = {
    "One\ntwo\n\nThree": "<p>One\ntwo</p><p>Three</p>",
    "# A *b*\n---": "<h2>A <em>b</em></h2><hr>",
    "**a *b* c** ~~d~~ `*e*`": "<p><strong>a <em>b</em> c</strong> <del>d</del> <code>*e*</code></p>",
    "***a***": "<p><strong><em>a</em></strong></p>",
    "2*3*4, a * b * c, snake_case_name, **open": "<p>2*3*4, a * b * c, snake_case_name, **open</p>",
    r"\*a\* \(x\)": r"<p>*a* \(x\)</p>",
    "So:\n3. a\n   - b\n\n4. c\nEnd": (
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
    ">" * 5000: "<blockquote>" * 8 + "<p>" + "&gt;" * 4992 + "</p>" + "</blockquote>" * 8,
}


def test_each_form_of_markdown(page):
    drawn = [
        re.sub(r' (dir="auto"|tabindex="0"|class="")', "", html) for html in page.evaluate(HTML_OF, [*DRAWN])
    ]
    assert drawn == [*DRAWN.values()]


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
    assert set(urls) == {f"{server.url}/v1/chat/completions"}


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
