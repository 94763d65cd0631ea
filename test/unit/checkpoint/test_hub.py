"""What is fetched from the hub, and what the user is told when the hub refuses."""

import json
import shutil

import pytest
from click.testing import CliRunner

from qwen25_omni_neuron import InputError, Omni
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.cli.commands.standin import standin as standin_command
from support.builds import user
from support.hub_server import REPO, hub_server
from support.saved_forms import FREQUENCIES, editing, save_as_version_5

HELLO = user("Hello")
SPOKEN = {"voice": "Ethan", "max_new_tokens": 3, "max_speech_tokens": 4, "seed": 0}


@pytest.fixture
def hub(copy, tmp_path):
    with hub_server(copy, tmp_path / "cache") as server:
        yield server


def weights_among(names):
    return {name for name in names if name.endswith((".safetensors", ".pt"))}


def test_a_hub_name_speaks_and_stays_at_the_commit_that_was_compiled(hub, omni, build):
    compiled = build(REPO)
    hub.commits.append("b" * 40)
    with Omni.load(compiled, progress=False) as loaded:
        assert loaded.generate(HELLO, **SPOKEN).codes == omni.generate(HELLO, **SPOKEN).codes
    assert [snapshot.name for snapshot in hub.cache.glob("*/snapshots/*")] == ["a" * 40]


@pytest.mark.parametrize("sharded", [True, False])
def test_only_the_files_that_are_read_are_fetched(hub, sharded):
    if not sharded:
        save_as_version_5(hub.folder)
    needed = {file.name for file in hub.folder.iterdir()} - {"standin.json"}
    shutil.copytree(hub.folder, hub.folder / "checkpoint-500")
    for name in ("trainer_state.json", "optimizer.pt", "model-00001-of-00009.safetensors", "log.txt"):
        (hub.folder / name).write_text("left by a training run")
    open_checkpoint(REPO)
    assert hub.fetched == needed


def test_another_model_on_the_hub_costs_only_its_config(hub, build):
    with editing(hub.folder / "config.json") as config:
        config["model_type"] = "llama"
    with pytest.raises(InputError, match="llama"):
        build(REPO)
    assert hub.fetched == {"config.json"}


def test_a_standin_like_a_hub_name_fetches_no_weights(hub, tmp_path):
    arguments = [str(tmp_path / "like"), "--like", REPO, "--layers", "1"]
    assert CliRunner().invoke(standin_command, arguments, catch_exceptions=False).exit_code == 0
    thinker = open_checkpoint(tmp_path / "like").config.thinker
    assert (thinker.num_hidden_layers, thinker.hidden_size) == (1, 448)
    assert "tokenizer.json" in hub.fetched
    assert not weights_among(hub.fetched)


def test_a_fine_tune_fetches_only_what_it_lacks_of_the_compiled_model(hub, standin, omni, build, tmp_path):
    compiled, tuned = build(REPO), save_as_version_5(shutil.copytree(standin, tmp_path / "tuned"))
    shutil.rmtree(hub.cache)  # as on another host
    hub.fetched.clear()
    with Omni.load(compiled, weights=tuned, progress=False) as loaded:
        assert (
            loaded.generate(HELLO, **SPOKEN).audio.tolist() == omni.generate(HELLO, **SPOKEN).audio.tolist()
        )
    shard = json.loads((standin / "model.safetensors.index.json").read_text())["weight_map"][FREQUENCIES]
    assert weights_among(hub.fetched) == {shard, "spk_dict.pt"}


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_repository_says_how_to_get_access(hub, status):
    hub.gate_status = status
    with pytest.raises(InputError, match=r"is gated.*Ask for access.*HF_TOKEN") as refusal:
        open_checkpoint(REPO)
    assert refusal.value.code == "checkpoint_unavailable"


@pytest.mark.parametrize(("name", "revision"), [("local/other", None), (REPO, "v9")])
def test_what_the_hub_lacks_or_hides_gets_one_line(hub, name, revision):
    with pytest.raises(InputError, match=f"{name}.*Check the name.*HF_TOKEN") as refusal:
        open_checkpoint(name, revision)
    assert refusal.value.code == "checkpoint_unavailable"
    assert "\n" not in str(refusal.value)


def test_a_folder_wins_over_a_hub_name(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(hub.folder, tmp_path / REPO)
    assert open_checkpoint(REPO).folder == folder
    assert not hub.fetched
