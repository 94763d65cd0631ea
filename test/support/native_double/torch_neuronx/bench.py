"""The test's side of the double: its orders, and the record of what happened."""

import json
import os
from pathlib import Path

SITE = Path(__file__).parents[1]


class RefusedError(Exception):
    """Something that the SDK forbids, or accepts and then gets wrong or makes slow."""


def ordered(name):
    return json.loads((SITE / "orders.json").read_text())[name]


def record(kind, **details):
    with (SITE / "events.jsonl").open("ab", buffering=0) as events:
        events.write(json.dumps({"kind": kind, "pid": os.getpid(), **details}).encode() + b"\n")


def refusal(reason):
    """The error to raise. It is recorded too, so that a caller cannot hide it by catching it."""
    record("refusal", reason=reason)
    return RefusedError(reason)
