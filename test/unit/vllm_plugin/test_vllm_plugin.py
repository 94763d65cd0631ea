"""The pieces that run inside vLLM, against the NxDI double. test_real_vllm.py runs them in vLLM."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoConfig

from qwen25_omni_neuron.checkpoint.adapting import adapted
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.cli.main import cli
from qwen25_omni_neuron.vllm_plugin.cache import view_folder
from qwen25_omni_neuron.vllm_plugin.view import View
from support import nxdi_double
from support.adapters import save_adapter
from support.reference import Reference
from support.saved_forms import save_as_version_5

OURS = "qwen25_omni_neuron.vllm_plugin"
NXDI = nxdi_double.PACKAGE
SETTINGS = {"tp_degree": 4, "batch_size": 2, "max_context_length": 32, "seq_len": 32}
IDS = torch.randint(256, (2, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def nxdi(tmp_path, monkeypatch):
    nxdi_double.install(tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield
    for name in [name for name in sys.modules if name.startswith((NXDI, f"{OURS}.model", f"{OURS}.worker"))]:
        del sys.modules[name]


def view_of(checkpoint, folder):
    result = CliRunner().invoke(cli, ["vllm", str(checkpoint), "--prepare-only", str(folder / "view")])
    assert result.exit_code == 0, result.output
    return folder / "view"


def started(view, name=f"{OURS}.model:OmniThinkerForCausalLM"):
    """Compiled, and then loaded from the artifacts alone, as at a restart."""
    model_class, artifacts = resolve_name(name), view.parent / "artifacts"
    config = model_class.get_config_cls()(
        model_class.get_neuron_config_cls()(**SETTINGS, torch_dtype="float32"),
        load_config=resolve_name(f"{NXDI}.utils.hf_adapter:load_pretrained_config")(str(view)),
    )
    model_class(view, config).compile(artifacts)
    model = model_class(artifacts)
    model.load(artifacts)
    return model


def step(model, slots, start, end):
    positions = torch.arange(start, end).expand(len(slots), -1)
    return model(IDS[slots, start:end], seq_ids=torch.tensor(slots), position_ids=positions).logits


@pytest.mark.parametrize(("layout", "alone"), [("7b", False), ("3b", False), ("7b", True)])
def test_converted_weights_give_the_thinkers_logits(layout, alone, standin_of, reference_of, tmp_path):
    checkpoint = standin_of(layout)
    thinker = reference_of(layout).model.thinker
    if alone:
        checkpoint = shutil.copytree(checkpoint, tmp_path / "alone", ignore=shutil.ignore_patterns("model*"))
        thinker.save_pretrained(checkpoint)
    model = started(view_of(checkpoint, tmp_path))
    prefills = torch.cat([step(model, [slot], 0, 8) for slot in (0, 1)])
    decodes = [step(model, [0, 1], position, position + 1) for position in range(8, 12)]
    with torch.no_grad():
        expected = thinker(input_ids=IDS, attention_mask=torch.ones_like(IDS)).logits[:, 7:]
    torch.testing.assert_close(torch.cat([prefills, *decodes], dim=1), expected)


@pytest.mark.parametrize("alone", [False, True])
def test_transformers_5s_tensor_names_give_the_same_logits(alone, standin, tmp_path):
    saved = shutil.copytree(standin, tmp_path / "saved")
    save_as_version_5(saved, thinker_alone=alone, original_names=False)
    ours, expected = started(view_of(saved, tmp_path / "a")), started(view_of(standin, tmp_path / "b"))
    assert torch.equal(step(ours, [0], 0, 8), step(expected, [0], 0, 8))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_beside_the_weights_is_merged(reference, standin, tmp_path):
    both = shutil.copytree(standin, tmp_path / "both")
    targets = r"thinker\.(model.*(q_proj|down_proj|embed_tokens)|lm_head)"
    save_adapter(reference.model, both, target_modules=targets)
    thinker = Reference(both).model.thinker
    with torch.no_grad():
        expected, plain = (
            each(input_ids=IDS[:1, :8]).logits[:, 7:] for each in (thinker, reference.model.thinker)
        )
    assert not torch.allclose(expected, plain, atol=0.01)
    torch.testing.assert_close(step(started(view_of(both, tmp_path)), [0], 0, 8), expected)

    before = view_folder(tmp_path, View.of(adapted(open_checkpoint(both), print)))
    save_adapter(reference.model, both, target_modules=targets, use_rslora=True)
    assert view_folder(tmp_path, View.of(adapted(open_checkpoint(both), print))) != before


def test_plain_qwen2_cannot_load_the_view(standin, tmp_path):
    with pytest.raises(RuntimeError, match="Missing key"):
        started(view_of(standin, tmp_path), f"{NXDI}.models.qwen2.modeling_qwen2:NeuronQwen2ForCausalLM")


def test_the_double_refuses_a_step_that_skips_a_position(standin, tmp_path):
    model = started(view_of(standin, tmp_path))
    step(model, [0], 0, 8)
    with pytest.raises(AssertionError, match="continue the slot's cache"):
        step(model, [0], 9, 10)


def test_the_entry_point_registers_the_views_architecture(standin, tmp_path, monkeypatch):
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    [entry_point] = project["entry-points"]["vllm.general_plugins"].values()
    [architecture] = AutoConfig.from_pretrained(view_of(standin, tmp_path)).architectures
    known = {}
    registry = SimpleNamespace(get_supported_archs=known.keys, register_model=known.__setitem__)
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(ModelRegistry=registry))
    resolve_name(entry_point)()
    assert known == {architecture: "vllm.model_executor.models.qwen2:Qwen2ForCausalLM"}


def test_the_entry_point_imports_no_heavy_library():
    code = f"import sys, {OURS}.plugin; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "vllm", NXDI} & set(imported)


def test_the_worker_adds_the_thinker_before_it_loads(monkeypatch):
    models, found = resolve_name(f"{NXDI}.utils.constants:MODEL_TYPES"), []

    class NeuronWorker:
        def load_model(self):
            found.append(models["omnithinker"]["causal-lm"])

    module = mock.Mock(NeuronWorker=NeuronWorker, NeuronxDistributedModelRunner=object)
    for name in ("neuron_worker", "neuronx_distributed_model_runner"):
        monkeypatch.setitem(sys.modules, f"vllm_neuron.worker.{name}", module)
    monkeypatch.setitem(sys.modules, "vllm.v1.sample.logits_processor", module)
    resolve_name(f"{OURS}.worker:OmniThinkerWorker")().load_model()
    assert [each.__name__ for each in found] == ["OmniThinkerForCausalLM"]
