"""A folder with both weights and an adapter, against what transformers and peft load from it."""

import copy
import json
import shutil
from contextlib import closing

import pytest
import torch
from peft import PeftModel

from qwen25_omni_neuron import InputError, Omni
from qwen25_omni_neuron.diagnostics.reference import load_reference
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.progress import Progress
from support.adapters import save_adapter
from support.builds import user
from support.hub_server import REPO, hub_server
from support.reference import Reference
from support.saved_forms import editing

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERIES = [f"{part}.model.layers.0.self_attn.q_proj.weight" for part in ("thinker", "talker")]


@pytest.fixture(scope="module")
def adapter(reference, tmp_path_factory):
    """Its config names the stand-in as its base."""
    targets = r"t(hin|al)ker\.model.*[qv]_proj"
    return save_adapter(reference.model, tmp_path_factory.mktemp("adapter"), target_modules=targets)


@pytest.fixture(scope="module")
def merged(reference, adapter):
    return PeftModel.from_pretrained(copy.deepcopy(reference.model), adapter).merge_and_unload()


@pytest.fixture
def both(standin, adapter, tmp_path):
    return shutil.copytree(adapter, shutil.copytree(standin, tmp_path / "both"), dirs_exist_ok=True)


def assert_runs_as(expected, compiled, **options):
    """Returns the model's identity."""
    with closing(Model(compiled, Progress(False), **options)) as model:
        for name in QUERIES:
            wanted = expected.get_parameter(name).detach()
            ours = model.weights.source(name.partition(".")[0]).tensors().read(name, *wanted.shape)
            torch.testing.assert_close(ours.float(), wanted)
        return model.identity()


def name_base(folder, base):
    with editing(folder / CONFIG) as config:
        config["base_model_name_or_path"] = base


def test_a_compiled_folder_answers_as_from_pretrained_does(both, build, reference, merged, capsys):
    name_base(both, str(both))
    expected = Reference(both).tokens(user("Hello."), 6)
    with Omni.load(build(both), progress=False) as omni:
        assert omni.generate(user("Hello."), max_new_tokens=6).token_ids == expected
        with load_reference(omni.engine.model.weights.source("thinker"), "thinker") as for_verify:
            name = QUERIES[0].removeprefix("thinker.")
            torch.testing.assert_close(for_verify.get_parameter(name), merged.get_parameter(QUERIES[0]))
    assert expected != reference.tokens(user("Hello."), 6)
    assert "Warning" not in capsys.readouterr().err


def test_it_is_applied_once_however_it_is_given(both, compiled, adapter, reference, merged, capsys):
    given = [{"weights": both}, {"weights": both, "lora": both}, {"weights": both, "lora": adapter}]
    (identity,) = {assert_runs_as(merged, compiled, **each) for each in [*given, {"lora": adapter}]}
    assert identity != assert_runs_as(reference.model, compiled)
    assert "Warning" not in capsys.readouterr().err


def test_another_adapter_goes_on_top(both, compiled, merged, tmp_path):
    second = save_adapter(merged.thinker, tmp_path / "second", target_modules=["q_proj"])
    twice = copy.deepcopy(merged)
    PeftModel.from_pretrained(twice.thinker, second).merge_and_unload()
    assert_runs_as(twice, compiled, weights=both, lora=second)


def test_weights_that_hold_it_already_do_not_get_it_again(both, compiled, merged, capsys):
    """transformers gives the same, since it applies the adapter to the base that this names."""
    rounded = copy.deepcopy(merged).bfloat16()
    rounded.save_pretrained(both)
    assert_runs_as(rounded.float(), compiled, weights=both)
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("base", ["local/not-downloaded", "/no/such/folder", "another model"])
def test_a_base_that_cannot_vouch_for_the_weights_is_warned_of(
    both, compiled, merged, standin_of, capsys, base
):
    name_base(both, str(standin_of("3b")) if base == "another model" else base)
    assert_runs_as(merged, compiled, weights=both)
    assert "applied to the weights beside it" in capsys.readouterr().err


def test_a_thinker_alone_speaks_with_the_compiled_checkpoints_adapter(both, build, standin, merged, tmp_path):
    alone = shutil.copytree(standin, tmp_path / "alone", ignore=shutil.ignore_patterns("model*"))
    merged.thinker.save_pretrained(alone)
    assert_runs_as(merged, build(both), weights=alone)


def test_it_is_fetched_from_the_hub(both, compiled, merged, tmp_path, capsys):
    name_base(both, REPO)
    with hub_server(both, tmp_path / "cache"):
        assert_runs_as(merged, compiled, weights=REPO)
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_half_an_adapter_is_warned_of(both, compiled, reference, capsys, name):
    (both / name).unlink()
    assert_runs_as(reference.model, compiled, weights=both)
    assert f"not applied, because {name} is missing" in capsys.readouterr().err


@pytest.mark.parametrize(("change", "code"), [({"use_dora": True}, "unsupported"), ({"r": 5}, "wrong")])
def test_one_that_cannot_be_merged_is_refused_before_a_compile(both, build, change, code):
    (both / CONFIG).write_text(json.dumps(json.loads((both / CONFIG).read_text()) | change))
    with pytest.raises(InputError, match="has an adapter beside its weights") as refusal:
        build(both)
    assert refusal.value.code == f"{code}_adapter"
