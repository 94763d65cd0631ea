"""Graphs that only save calls: their defaults, and a build in which they fail, on the SDK's double."""

import json
import re
import shutil
from pathlib import Path

import pytest

from qwen25_omni_neuron import CompiledModelError, Omni, compile_model
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.compilation.folder import CompiledFolder
from qwen25_omni_neuron.compilation.planning import plan
from qwen25_omni_neuron.progress import Progress
from support.builds import SMALL, TALKER_CONTEXT, user
from support.commands import follow
from support.spying import graph_calls

pytest_plugins = ["support.neuron_double.fixtures"]

DECODE = [[1, 128], [2, TALKER_CONTEXT]]
NARROW, WIDE = (f"steps_{batch}x{length}" for batch, length in DECODE)
BUILD = SMALL | {
    "backend": "neuron",
    "tensor_parallel_size": 1,
    "max_num_seqs": 2,
    "components": ["thinker", "talker", "dit"],
    "place": {"thinker": "cpu", "dit": "cpu"},
    "buckets": {"talker_prefill": [(128, TALKER_CONTEXT)], "talker_decode": DECODE, "dit": [2, 4]},
}
SPEECH = {"voice": "Ethan", "speech_quality": "fast", "max_new_tokens": 3, "max_speech_tokens": 9, "seed": 1}


def steps_of(folder):
    return json.loads((folder / "manifest.json").read_text())["settings"]["buckets"]["talker_steps"]


@pytest.mark.parametrize(("rejected", "left"), [([WIDE], DECODE[:1]), ([NARROW, WIDE], [])])
def test_a_build_stands_without_the_optional_graphs_that_failed(
    standin, sdk, omni, tmp_path, capsys, rejected, left
):
    sdk.order(reject=rejected)
    compile_model(standin, tmp_path, **BUILD)
    warning = capsys.readouterr().err
    assert f"optional talker graph {', '.join(rejected)} did not compile" in warning
    assert "layout" not in warning and all(build["priority"] for build in sdk.events("build"))
    log = Path(re.search(r"The reason is in (\S+)\. ", warning)[1])
    assert "NCC_EVRF007" in log.read_text()
    assert steps_of(tmp_path) == left

    with Omni.load(tmp_path, progress=False) as loaded, graph_calls(loaded, "talker") as calls:
        assert loaded.generate(user("Hi"), **SPEECH).codes == omni.generate(user("Hi"), **SPEECH).codes
    assert (("talker", NARROW) in calls) == bool(left)

    builds = len(sdk.events("build"))
    compile_model(standin, tmp_path, **BUILD)
    assert len(sdk.events("build")) == builds == 2

    sdk.order()
    follow(warning)
    assert steps_of(tmp_path) == DECODE and not log.exists()


def test_a_plain_graph_that_fails_beside_an_optional_one_is_an_error(standin, sdk, tmp_path):
    sdk.order(reject=[WIDE, f"decode_2x{TALKER_CONTEXT}"])
    with pytest.raises(CompiledModelError, match=rf"decode_2x{TALKER_CONTEXT}, {WIDE} did not compile"):
        compile_model(standin, tmp_path, **BUILD, weight_layout=False)


def test_optional_graphs_follow_the_plain_ones_until_the_user_chooses(standin, sdk, tmp_path):
    def steps_after(**given):
        planned, _ = plan(
            open_checkpoint(standin), given, CompiledFolder(tmp_path).manifest(), Progress(False)
        )
        return planned.buckets.talker_steps

    compile_model(standin, tmp_path, **BUILD | {"backend": "cpu"})
    assert steps_after() == ()
    assert steps_after(backend="neuron") == ((1, 128), (2, TALKER_CONTEXT))
    follow(f"qwen25-omni compile {standin} {tmp_path} --buckets talker_steps=2x128")
    assert steps_after(backend="neuron") == ((2, 128),)
    assert steps_after(max_num_seqs=1) == ()
    follow(f"qwen25-omni compile {standin} {tmp_path} --buckets talker_steps=none")
    assert steps_of(tmp_path) == []


def test_compile_gives_an_older_folder_the_default_ones(standin, sdk, tmp_path):
    folder = CompiledFolder(
        shutil.copytree(Path(__file__).parents[2] / "data/neuron-graphs-1", tmp_path / "old")
    )
    checkpoint, stored = open_checkpoint(standin), folder.manifest()
    assert stored.built_settings(checkpoint.config).buckets.talker_steps == ()
    planned, _ = plan(checkpoint, {}, stored, Progress(False))
    assert planned.buckets.talker_steps == planned.buckets.talker_decode
