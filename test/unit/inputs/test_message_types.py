"""A newcomer's messages pass the type checker, and the usual mistakes do not."""

import re
from pathlib import Path

from mypy import api

from qwen25_omni_neuron.inputs.messages import types

PROGRAM = """
from pathlib import Path

def generate(messages: Messages) -> None: ...
def encode(item: ContentPart) -> None: ...

generate([{"role": "user", "content": "Hi"}])
generate([{"role": "user", "content": [{"type": "video", "video": Path("a"), "fps": 1}, {"text": "Hi"}]}])
plain = [{"role": "user", "content": "Hi"}]
generate(plain)
image = {"type": "image", "image": "a.jpg", "max_pixels": 9}
encode(image)
parts = [{"role": "user", "content": [image, {"type": "text", "text": "Hi"}]}]
generate(parts)
mixed = [{"role": "system", "content": "Hi"}, {"role": "user", "content": [{"audio": "a.wav"}]}]
generate(mixed)
declared: list[ChatMessage] = [{"role": "user", "content": [{"image_url": {"url": "a"}}]}]
generate(declared)
generate("Hi")  # wrong
generate({"role": "user", "content": "Hi"})  # wrong
generate(plain[0])  # wrong
encode("a.jpg")  # wrong
robot: ChatMessage = {"role": "robot", "content": "Hi"}  # wrong
"""


def test_mypy_refuses_only_the_mistakes(tmp_path):
    source = Path(types.__file__).read_text() + PROGRAM
    report, _, _ = api.run(["--config-file=", f"--cache-dir={tmp_path}", "-c", source])
    refused = {int(line) for line in re.findall(r":(\d+): error", report)}
    assert refused == {number for number, line in enumerate(source.split("\n"), 1) if "# wrong" in line}
