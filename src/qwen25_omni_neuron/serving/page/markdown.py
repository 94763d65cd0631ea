"""Parses a reply's Markdown into a tree that the page turns into DOM nodes.

HTML stays text and a picture becomes a link, so a reply can neither run nor load anything.
"""

import re
from collections.abc import Sequence
from typing import Any

from linkify_it import LinkifyIt
from markdown_it import MarkdownIt
from markdown_it.rules_block.table import escapedSplit
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token

Node = str | list[Any]  # a text, or [tag, properties, *children]

MAX_DEPTH = 20
MAX_CELLS = 30_000  # short rows are padded, so a small text could make millions
_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_LITERAL = re.compile(
    r"\\[!-/:-@\[-`{-~]"  # a backslash escapes a mark, but is kept for paths and LaTeX
    r"|\[\]"  # a link with no words would show nothing
)
_ARITHMETIC = re.compile(r"(?<=[\w)])(\*[\w(]|\*\*\d)", re.ASCII)
_CHINESE_PUNCTUATION = re.compile("[\u3000-\u303f\uff01-\uff0f\uff1a-\uff1f]")
_WORD = re.compile(r"\S*")
_DIRECTED = ("p", "blockquote", "h2", "h3", "h4", "h5", "h6")  # each finds its own direction of writing


def parse_markdown(text: str) -> list[Node]:
    """Returns the blocks of `text`, which may be the first part of a reply. It is not thread-safe."""
    lines = re.split(r"\r\n?|\n", text)
    most_cells = len(lines) * max(line.count("|") for line in lines)
    tokens = (_PARSER if most_cells <= MAX_CELLS else _PARSER_WITHOUT_TABLES).parse(text)
    blocks, start = list[Node](), 0
    for end, token in enumerate(tokens, 1):
        if token.level == 0 and token.nesting <= 0:
            block, start = tokens[start:end], end
            if _drops_text(block, lines):
                blocks.append(["p", {"dir": "auto"}, "\n".join(_lines_of(block[0], lines))])
            else:
                blocks += _nodes(block)
    return blocks


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_LINK.match(url))

    def normalizeLinkText(self, link: str) -> str:
        return link  # not decoded, or a punycode host could pass for another


class _LinkFinder(LinkifyIt):
    """Ends a bare URL at Chinese punctuation too, since no space follows it."""

    def match(self, text: str) -> Any:
        return super().match(_CHINESE_PUNCTUATION.sub(" ", text))

    def match_at_start(self, text: str) -> Any:
        word = next(_WORD.finditer(text))[0]
        return super().match_at_start(_CHINESE_PUNCTUATION.sub(" ", word))


def _literal(state: StateInline, silent: bool) -> bool:
    """Keeps what `_LITERAL` matches as it was written."""
    if not (found := _LITERAL.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def _emphasis(state: StateInline, silent: bool) -> bool:
    """CommonMark's emphasis, except that `2*3*4` and `__init__` are text, and `**` works in Chinese."""
    start, known = state.pos, len(state.delimiters)
    if not emphasis.tokenize(state, silent):
        return False
    text, end = state.src, state.pos
    before, marks, after = text[start - 1 : start], text[start:end], text[end : end + 1]
    for delimiter in state.delimiters[known:]:
        if marks.startswith("__") or _ARITHMETIC.match(text, start):
            delimiter.open = delimiter.close = False
        elif marks == "**" and not (before + after).isascii():  # Chinese has no spaces
            delimiter.open, delimiter.close = bool(after.strip()), bool(before.strip())
    return True


def _make_parser() -> MarkdownIt:
    parser = _Parser("js-default", {"linkify": True, "maxNesting": MAX_DEPTH})
    # The first two would hide what was written. The third makes a heading of the line above a new list.
    parser.disable(["entity", "reference", "lheading"])
    parser.inline.ruler.at("escape", _literal)
    parser.inline.ruler.at("emphasis", _emphasis)
    parser.linkify = _LinkFinder().set({"fuzzy_link": False})  # or main.py would be a link
    return parser


_PARSER, _PARSER_WITHOUT_TABLES = _make_parser(), _make_parser().disable("table")


def _drops_text(block: Sequence[Token], lines: list[str]) -> bool:
    """Whether the parser left out part of what was written."""
    for token in block:
        if token.nesting > 0 and token.level >= MAX_DEPTH - 1:
            return True
        if any(each.attrs.get("href", each.attrs.get("src")) == "" for each in token.children or ()):
            return True  # a link with no address, such as handlers[name]()
        if token.type == "table_open":
            rows = [row.strip("> \t").removeprefix("|").removesuffix("|") for row in _lines_of(token, lines)]
            if max(len(escapedSplit(row)) for row in rows) > len(escapedSplit(rows[1])):
                return True  # a row with more cells than its table has columns
    return False


def _lines_of(token: Token, lines: list[str]) -> list[str]:
    assert token.map is not None
    return lines[token.map[0] : token.map[1]]


def _nodes(tokens: Sequence[Token]) -> list[Node]:
    """Nests a flat list of tokens."""
    opened: list[list[Any]] = [[]]
    for token in tokens:
        if token.nesting > 0:
            node = _element(token)
            # Inline marks can nest without limit, and JSON cannot.
            if len(opened) <= MAX_DEPTH:
                opened[-1].append(node)
            opened.append(node if len(opened) <= MAX_DEPTH else opened[-1])
        elif token.nesting < 0:
            opened.pop()
        else:
            opened[-1] += _leaves(token)
    return opened[0]


def _element(token: Token) -> list[Any]:
    tag = token.tag
    if token.type == "heading_open":
        tag = f"h{min(int(tag[1]) + 1, 6)}"  # h1 is the page's
    if tag == "a":
        return _link(token.attrs["href"])
    if tag == "ol":
        return [tag, {"start": token.attrs["start"]} if token.attrs else {}]
    if tag in ("th", "td"):
        return [tag, {"className": str(token.attrs.get("style", "")).removeprefix("text-align:")}]
    if tag == "table":
        return [tag, {"tabIndex": 0}]  # so that a keyboard can scroll it
    return ["del" if tag == "s" else tag, {"dir": "auto"} if tag in _DIRECTED else {}]


def _leaves(token: Token) -> list[Node]:
    match token.type:
        case "inline":
            return _nodes(token.children or ())
        case "image":
            return [[*_link(token.attrs["src"]), token.content or token.attrs["src"]]]
        case "fence" | "code_block":
            return [["pre", {"tabIndex": 0}, ["code", {}, token.content.removesuffix("\n")]]]
        case "code_inline":
            return [["code", {}, token.content]]
        case "hr":
            return [["hr", {}]]
        case "softbreak" | "hardbreak":
            return ["\n"]
    return [token.content] if token.content else []


def _link(url: object) -> list[Any]:
    return ["a", {"href": url, "title": url, "target": "_blank", "rel": "noreferrer"}]
