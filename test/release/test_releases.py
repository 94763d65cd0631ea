"""What each earlier release made, and what its manual showed, with this checkout's code.

It needs git's history, and those releases' dependencies in this environment.
"""

import json
import os
import pickle
import re
import runpy
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import soundfile
from safetensors.torch import load_file, save_file
from transformers import Qwen2_5OmniConfig

from qwen25_omni_neuron import Omni
from support.builds import user
from support.hub import require_chat_model
from support.media import write_picture, write_wav
from support.spying import wait_until

pytestmark = pytest.mark.full_size

RELEASES = {"0.1.0": "5d1dc9d", "0.2.0": "0e337f7"}
BEFORE_A_FRAGMENT = """
from qwen25_omni_neuron import InputError, Omni
omni, conversations = Omni.load("compiled"), [[{"role": "user", "content": "Hi"}]]
"""
CHECKOUT = Path(__file__).resolve().parents[2]
RECORD = Path(__file__).with_name("record.py")
CASES = runpy.run_path(str(RECORD))
BATCH_LINES = 60


def environment(source):
    """Makes a process import the package and the tests' helpers from the checkout `source`."""
    paths = os.pathsep.join([str(source / "src"), str(source / "test")])
    return {**os.environ, "PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    folder, commit = tmp_path_factory.mktemp("release"), RELEASES[request.param]
    archive = subprocess.check_output(["git", "archive", commit], cwd=CHECKOUT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def kept(release, tmp_path_factory):
    """The folder of a user of that release. Their compiled folder is read-only."""
    folder = tmp_path_factory.mktemp("kept")
    subprocess.run([sys.executable, RECORD], cwd=folder, env=environment(release), check=True)
    subprocess.run(["chmod", "-R", "a-w", folder / "compiled"], check=True)
    yield folder
    subprocess.run(["chmod", "-R", "u+w", folder / "compiled"], check=True)


@pytest.fixture(scope="module")
def earlier_answers(release, kept):
    made = pickle.loads((kept / "made.pickle").read_bytes())
    assert Path(made["source"]).is_relative_to(release)
    return made["answers"]


def contents(folder):
    """Root ignores permissions, so a write shows only here."""
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def test_its_folder_loads_untouched_and_gives_the_same_replies(kept, earlier_answers):
    before = contents(kept / "compiled")
    with Omni.load(kept / "compiled", preload=True, progress=False) as omni:
        assert CASES["answers"](omni, kept) == earlier_answers
    assert contents(kept / "compiled") == before
    assert earlier_answers["speech"]["codes"]
    assert len({earlier_answers[name]["text"] for name in ("text", *CASES["MEDIA"])}) == 4


def test_its_embeddings_give_the_replies_of_their_media(kept, earlier_answers):
    with Omni.load(kept / "compiled", progress=False) as omni:
        for kind in CASES["MEDIA"]:
            part = {"type": f"{kind}_embeds", f"{kind}_embeds": kept / f"{kind}.safetensors"}
            assert CASES["answer"](omni, part) == earlier_answers[kind]


def test_its_interrupted_batch_resumes(release, kept, tmp_path):
    questions = {f"duck-{number}": user(f"Describe duck {number}.") for number in range(BATCH_LINES)}
    lines = [
        {"custom_id": name, "url": "/v1/chat/completions", "body": {"messages": messages, "max_tokens": 8}}
        for name, messages in questions.items()
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    output = tmp_path / "out"
    arguments = ["run-batch", kept / "compiled", "-i", tmp_path / "in", "-o", output]
    command = [sys.executable, "-m", "qwen25_omni_neuron", *arguments]

    def finished():
        return output.read_bytes().split(b"\n")[:-1] if output.exists() else []

    with subprocess.Popen(command, env=environment(release), process_group=0) as run:
        try:
            wait_until(lambda: len(finished()) >= BATCH_LINES // 3 or run.poll() is not None, 300)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
    earlier = finished()
    assert 0 < len(earlier) < BATCH_LINES
    with output.open("ab") as file:
        file.write(earlier[0][:40])  # as if the kill had come in the middle of a line

    subprocess.run(command, env=environment(CHECKOUT), check=True)
    assert set(earlier) < set(finished())
    results = list(map(json.loads, output.read_bytes().splitlines()))
    assert sorted(result["custom_id"] for result in results) == sorted(questions)
    with Omni.load(kept / "compiled", progress=False) as omni:
        expected = omni.generate_batch(questions.values(), max_new_tokens=8)
    for result in results:
        text = result["response"]["body"]["choices"][0]["message"]["content"]
        assert text == expected[list(questions).index(result["custom_id"])].text


def write_brief_speaker(standin, folder):
    """A copy that soon ends its text and its speech, since the examples set no limit."""
    shutil.copytree(standin, folder)
    config = Qwen2_5OmniConfig.from_pretrained(folder)
    ends = {
        "thinker.lm_head.weight": config.thinker_config.eos_token_id,
        "talker.codec_head.weight": config.talker_config.tts_codec_end_token_id,
    }
    for shard in folder.glob("*.safetensors"):
        tensors = {name: values.clone() for name, values in load_file(shard).items()}
        for name in ends.keys() & tensors.keys():
            tensors[name][ends[name]] = 2 * tensors[name][0]
        save_file(tensors, shard, {"format": "pt"})


def code_blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture
def run(kept, tmp_path):
    """Runs an example in a folder that has the files that it names, and returns what it printed."""
    write_brief_speaker(kept / "standin", tmp_path / "Qwen" / "Qwen2.5-Omni-7B")
    (tmp_path / "story.txt").write_text("The ducks went home.")
    write_picture(tmp_path / "duck.jpg")
    write_wav(tmp_path / "question.wav")
    programs = tmp_path / "bin"
    programs.mkdir()
    scripts = {"qwen25-omni": f'exec "{sys.executable}" -m qwen25_omni_neuron "$@"', "aplay": "cat > played"}
    for name, line in scripts.items():
        (programs / name).write_text(f"#!/bin/sh\n{line}\n")
        (programs / name).chmod(0o755)
    variables = environment(CHECKOUT) | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    shells = {"python": [sys.executable, "-c"], "sh": ["bash", "-e", "-o", "pipefail", "-c"]}
    return lambda language, code: subprocess.check_output(
        [*shells[language], code], cwd=tmp_path, env=variables, input=b"Tell me about ducks.\n"
    )


def test_its_readmes_programs_run_unchanged(release, run, tmp_path):
    """`doctor` would find no Trainium, and `serve` does not end."""
    require_chat_model()
    blocks = code_blocks(release / "README.md")
    shell = "".join(code for language, code in blocks if language == "sh")
    commands = re.findall(r"^qwen25-omni (?!doctor|serve).*", shell, re.M)
    assert len(commands) == 6
    assert "blue" in "".join(run("sh", each).decode(errors="replace") for each in commands)
    assert soundfile.read(tmp_path / "answer.wav")[1] == 24000
    (program,) = [code for language, code in blocks if language == "python"]
    assert run("python", program).strip()


def test_its_api_examples_run_unchanged(release, run, tmp_path):
    examples = code_blocks(release / "docs" / "api.md")
    assert {language for language, _ in examples} == {"python", "sh"}
    for language, code in examples:
        is_fragment = language == "python" and "import" not in code
        program = f"{BEFORE_A_FRAGMENT}{code}print('ran')" if is_fragment else code
        printed = run(language, program)
        assert (tmp_path / "ducks.mp3").stat().st_size if "-o ducks.mp3" in code else printed.strip(), code
    samples, rate = soundfile.read(tmp_path / "played")
    assert rate == 24000 and samples.any()


def test_its_tests_of_the_public_surface_pass(release, tmp_path):
    """They get this checkout's fixtures, since a release's own fixtures import its private names."""
    for name in ("test/data", "test/unit/test_public_surface.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (release / name).is_dir() else shutil.copy)(release / name, tmp_path / name)
    shutil.copy(CHECKOUT / "test" / "conftest.py", tmp_path / "test")
    # These forbid additions to a manifest and to the flags, or read the wording of a page.
    chosen = "not (test_a_folder_of_format_1 or test_no_flag_is_left_out or test_the_page_lists_the_surface)"
    command = [sys.executable, "-m", "pytest", "-q", "test/unit/test_public_surface.py", "-k", chosen]
    subprocess.run(command, cwd=tmp_path, env=environment(CHECKOUT), check=True)
