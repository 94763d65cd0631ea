"""The double's line to the test: orders come in and events go out, as files in the site folder."""

import json
import os
from pathlib import Path

SITE = Path(__file__).parents[1]


def orders():
    return json.loads((SITE / "orders.json").read_text())


def note(kind, **details):
    with (SITE / "events.jsonl").open("a") as file:
        file.write(json.dumps({"kind": kind, "pid": os.getpid(), **details}) + "\n")
