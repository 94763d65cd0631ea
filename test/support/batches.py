"""Writes a batch's lines, runs it, and reads its results."""

import json

import pytest

from qwen25_omni_neuron.cli.main import main
from support.builds import user


def line(custom_id, url="/v1/chat/completions", **body):
    body = body or {"messages": user(custom_id), "max_tokens": 4}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}).encode()


def run(compiled, folder, *flags):
    with pytest.raises(SystemExit) as caught:
        main(["run-batch", str(compiled), "-i", str(folder / "in"), "-o", str(folder / "out"), *flags])
    return caught.value.code


def results(folder, name="out"):
    return [json.loads(text) for text in (folder / name).read_bytes().splitlines()]
