"""The commands of docs/benchmarks.md, with the real harnesses and their own tasks, on tiny local data sets.

A stand-in takes the place of Qwen's checkpoint, as a folder with that name.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import soundfile

from support.media import write_mp3, write_picture, write_wav
from support.scoring import TOLERANCE

pytestmark = pytest.mark.clients

NAME = "Qwen/Qwen2.5-Omni-7B"
PAGE = (Path(__file__).parents[2] / "docs" / "benchmarks.md").read_text()
BRIEFLY = '--generation-config \'{"temperature": 0, "max_tokens": 48}\''
ONE_SUBSET = '--dataset-args \'{"mmmu": {"subset_list": ["Art"]}}\''


def block(marker):
    (found,) = [each for each in re.findall(r"```\w+\n(.*?)\n```", PAGE, re.DOTALL) if marker in each]
    return found


@pytest.fixture
def environment(guarded):
    programs = Path(os.environ["QWEN25_OMNI_HARNESSES_ENV"], "bin").absolute()
    return lambda port: guarded(port) | {"PATH": f"{programs}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}


@pytest.fixture
def shell(home, environment, key):
    """Runs a command beside the data sets. It may reach only `port`, which takes 8000's place."""

    def run(command, port=0):
        command = (
            command.replace(":8000", f":{port}")
            .replace("KEY=none", f"KEY={key}")
            .replace("key none", f"key {key}")
        )
        subprocess.run(["bash", "-c", command], env=environment(port), cwd=home, check=True, timeout=900)
        assert not (home / "refused").read_text(), "The harness tried to reach other addresses."

    for seed in (0, 1):
        write_picture(home / f"{seed}.png", seed=seed)
        write_wav(home / f"{seed}.wav", seconds=2 + seed, seed=seed)
        write_mp3(home / f"{seed}.mp3", seed=seed)
    (home / NAME).parent.mkdir()
    run(f"python {Path(__file__).with_name('local_datasets.py')}")
    return run


def lines(folder, pattern):
    return [
        json.loads(each) for path in sorted(folder.rglob(pattern)) for each in path.read_bytes().splitlines()
    ]


def test_lm_eval_gives_the_scores_that_it_gives_through_transformers(
    shell, home, serve, build, trained_standin
):
    (home / NAME).symlink_to(trained_standin)
    buckets = {"thinker_prefill": [(32, 128), (64, 8192)], "thinker_decode": [(2, 8192)]}
    compiled = build(
        trained_standin, components=["thinker"], max_model_len=8192, max_num_seqs=2, buckets=buckets
    )
    shell(block("lm_eval --tasks"), serve(compiled, f"--served-model-name={NAME}"))
    # In float32, transformers' own sum over a long choice is 7e-5 off, which is most of the tolerance.
    (home / "theirs.py").write_text(
        block("import lm_eval").replace('dtype="auto"', 'dtype="float64"')
        + "\nimport json; json.dump(results, open('theirs.json', 'w'), default=str)"
    )
    shell("python theirs.py")

    theirs = json.loads((home / "theirs.json").read_text())
    (summary,) = (home / "lm-eval-ours").rglob("results_*.json")
    assert json.loads(summary.read_text())["results"] == theirs["results"]
    assert 0 < theirs["results"]["arc_easy"]["acc,none"] < 1, "or else equal scores would say little"

    def answers(samples):
        return [answer for each in samples for (answer,) in each["resps"]]

    ours, expected = answers(lines(home, "samples_arc_easy*")), answers(theirs["samples"]["arc_easy"])
    assert [float(logprob) for logprob, _ in ours] == pytest.approx(
        [each for each, _ in expected], abs=TOLERANCE
    )
    assert [is_greedy for _, is_greedy in ours] == [str(each) for _, each in expected]
    assert answers(lines(home, "samples_gsm8k*")) == answers(theirs["samples"]["gsm8k"])


def test_evalscope_gets_the_answers_that_it_gets_from_transformers(
    shell, home, serve, start, environment, compiled, standin
):
    def answers(folder):
        rows = {
            path.name: lines(path.parent, path.name)
            for path in (home / folder).rglob("predictions/*/*.jsonl")
        }
        return {
            (name, row["index"]): row["model_output"]["choices"][0]["message"]["content"]
            for name in rows
            for row in rows[name]
        }

    (home / NAME).symlink_to(standin)
    command = f"{block('--datasets librispeech')} {BRIEFLY} {ONE_SUBSET}"
    shell(command, serve(compiled, f"--served-model-name={NAME}"))
    server = block("transformers serve") + " --dtype float32"
    port = start(
        lambda port: (["bash", "-c", "exec " + server.replace("8001", str(port))], environment(port)), home
    )
    shell(command.replace("evalscope-ours", "evalscope-theirs"), port)
    # transformers' server ignores max_tokens for this model, and ours may stop inside a character.
    ours = {name: text.rstrip("\ufffd") for name, text in answers("evalscope-ours").items()}
    assert ours == {name: text[: len(ours[name])] for name, text in answers("evalscope-theirs").items()}
    assert len(set(ours.values())) == 8, "each answer must depend on its media"


def test_evalscope_has_the_server_speak_and_then_transcribe(shell, home, serve, compiled):
    flags = ("--max-speech-tokens=25", "--speech-quality=fast")
    shell(block("--datasets seed_tts_eval"), serve(compiled, f"--served-model-name={NAME}", *flags))
    sounds = list((home / "evalscope-speech").rglob("*.wav"))
    assert len(sounds) == 2 and all(len(soundfile.read(each)[0]) for each in sounds)
    # It counts a failed transcription as a score, so only this shows that there was none.
    notes = [row["sample_score"]["score"]["metadata"] for row in lines(home, "reviews/*/*.jsonl")]
    assert [list(each) for each in notes] == [["transcription"]] * 2
