"""Summarizes a batch's results: failures, replies that were cut short, and each kind of warning."""

import re
from collections import Counter
from typing import Any

from qwen25_omni_neuron.serving.responses.input import Json

_CUT_JSON = "The token limit cut the reply in "  # the only sign of a tool call that was cut in its name
# Two warnings are of one kind if they differ only in these.
_PARTICULARS = re.compile(
    r"""(?<!\w)(['"])(\\.|[^\\])*?\1(?!\w)"""  # a file's name
    r"|\bat (\w+\[\d+\]\S*|`file`)"  # a place in the request
    r"|\d([\d,.]*\d)?"
    r"|(?<=schema of )\S+|(?<=arguments of )\S+|(?<=enforced:).*"  # a tool's name, and what its schema has
)


class Summary:
    """The counts for one output file, over all the runs that wrote it."""

    def __init__(self) -> None:
        self._succeeded = 0
        self._counts = Counter[tuple[str, str]]()  # by what is counted, and its kind
        self._examples: dict[tuple[str, str], str] = {}

    @property
    def failed(self) -> int:
        """How many results are failures."""
        return sum(count for (what, _), count in self._counts.items() if what == "Failed")

    def add(self, result: Json) -> None:
        """Counts a result, at most once for each kind."""
        body, example = body_of(result), f"{result['custom_id']!r:.100}"
        if error := result["error"]:
            found = {
                ("Failed", error["code"]): f"line {error['line']} ({error['code']}): {error['message']:.300}"
            }
        else:
            self._succeeded += 1
            found = {("Warning", kind_of(text)): f"{example}: {text}" for text in body.get("warnings", ())}
            if _is_cut(body):
                found["Cut", ""] = f"{example}: The reply ended at its limit of tokens."
        self._counts.update(found.keys())
        for key, text in found.items():
            self._examples.setdefault(key, text)

    def report(self) -> list[str]:
        """The totals, and then a line for each kind, with its first example."""
        cut = self._counts["Cut", ""]
        totals = f"{self._succeeded:,} succeeded, {cut:,} of them cut short, and {self.failed:,} failed."
        return [totals] + [
            f"{key[0]}: {counted(count, 'result')}, such as {self._examples[key]}"
            for key, count in self._counts.most_common()
        ]


def kind_of(warning: str) -> str:
    """A warning's text without the names and numbers that differ from line to line."""
    return _PARTICULARS.sub("", warning)


def body_of(result: Json) -> Json:
    """The body of a result's response."""
    body = result["response"]["body"]
    return body if isinstance(body, dict) else {}


def cut_json_warning(body: Json) -> str | None:
    """The warning that a reply's JSON or tool call is cut short, if it has one."""
    return next((text for text in body.get("warnings", ()) if text.startswith(_CUT_JSON)), None)


def counted(count: int, noun: str) -> str:
    """Formats a count with its noun, such as "1 result" or "2,000 results"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _is_cut(body: Json) -> bool:
    """Whether a reply hit its token limit. Each route reports that in a different field."""
    choices: list[Any] = body.get("choices", [])
    only_echoes = body.get("object") == "text_completion" and not body["usage"]["completion_tokens"]
    in_chat = not only_echoes and any(choice.get("finish_reason") == "length" for choice in choices)
    return in_chat or body.get("status") == "incomplete" or bool(body.get("cut"))
