"""Parses a client's JSON, and first refuses any that has too many values.

Each value becomes an object that is many times its size in the text, and the parser stops all other threads
while it makes them. So a limit on bytes alone protects neither the memory nor `/health`.
"""

import asyncio
import json
from typing import Any

from qwen25_omni_neuron.serving.http.errors import HttpError

MAX_VALUES = 500_000  # a conversation with the most messages, parts, calls and tools has about 450,000
SLICE = 1 << 18  # characters that are worked on without a pause for other threads


async def parse_json(data: str | bytes) -> Any:
    """Returns what `json.loads` would, and raises what it would. Too many values raise `HttpError`."""
    return await asyncio.to_thread(_parse_long, data) if len(data) > SLICE else json.loads(data)


def _parse_long(data: str | bytes) -> Any:
    # Decoded first, since a byte of UTF-16 can look like a quote.
    text = data if isinstance(data, str) else data.decode(json.detect_encoding(data), "surrogatepass")
    if has_more_values(text, MAX_VALUES):
        message = f"The JSON has over {MAX_VALUES:,} values, which is this server's limit. Split it up."
        raise HttpError(400, "limit_exceeded", message)
    # Long integers are slow to convert, and a call into Python lets other threads run between them.
    return json.loads(text, parse_int=lambda digits: int(digits))


def has_more_values(text: str, limit: int) -> bool:
    """Whether the arrays and objects hold over `limit` values in all. An empty one counts as holding one.

    Each value follows a comma or an opening bracket, so it counts those that are outside the strings.
    """
    count, in_string, open_escape = 0, 0, ""
    for start in range(0, len(text), SLICE):
        piece = (open_escape + text[start : start + SLICE]).replace("\\\\", "").replace('\\"', "")
        open_escape = "\\" if piece.endswith("\\") else ""
        between_quotes = piece.split('"')
        outside = "".join(between_quotes[in_string::2])
        in_string = (in_string + len(between_quotes) - 1) % 2
        count += sum(map(outside.count, ",[{"))
        if count > limit:
            return True
    return False
