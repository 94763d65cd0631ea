"""Each planted fault is named, and a sound graph has none."""

import json
from dataclasses import replace

import pytest

from qwen25_omni_neuron.backends.lowering.lowered import lower
from qwen25_omni_neuron.backends.lowering.violations import violations
from qwen25_omni_neuron.cli.main import main
from qwen25_omni_neuron.diagnostics.lower import report as lowering
from qwen25_omni_neuron.errors import EngineError
from support.hlo_digests import normalised
from support.hlo_faults import planted
from support.hlo_sizes import REAL_SIZES, write_real_config

FAULTS = {
    "f64": "computes in f64",
    "sort": "has a sort",
    "topk": "has a sort",
    "argmax": "has an argmax",
    "cumsum": "do cumsum on the host",
    "infinity": "infinite constant",
    "host_tensor": "host tensor of shape [8]",
    "int64_input": "Input 1 is torch.int64",
    "int64_output": "Output 0 is s64",
    "no_output": "returns no tensor",
    "unused_input": "Input 1 is unused",
    "unused_weight": "weight spare is unused",
    "narrow_reduce": "all-reduce in bf16",
    "in_place": "cache is written in place",
    "growing_state": "cache changes its shape",
    "unwritten_state": "cache is not written",
    "dotted_tag": "'a.b' cannot be a key",
    "reserved_tag": "'forward' cannot be a key",
    "starred": "takes *inputs",
    "split_by_list": "split with a list of sizes",
    "split_function": "split with a list of sizes",
    "split_with_sizes": "split with a list of sizes",
    "early_gelu": "look F.gelu up when it is called",
    "narrow_gelu": "GELU in bf16",
    "read_after_write": "cache is read after it is written",
    "read_through_a_view": "cache is read after it is written",
}


@pytest.fixture(scope="module")
def outcomes():
    """Each fault's graph, or the error that stopped the lowering."""
    found = {}
    try:
        for graph in lower([planted(fault) for fault in ["sound", *FAULTS, "raises"]]):
            found[graph.component] = graph
    except EngineError as error:
        found["error"] = error
    return found


def test_a_sound_graph_has_no_violation(outcomes):
    assert violations(planted("sound"), outcomes["sound"]) == []


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(outcomes, fault):
    assert FAULTS[fault] in " ".join(violations(planted(fault), outcomes[fault]))


def test_a_dynamic_shape_is_named(outcomes):
    # Planted in the text, since torch-xla crashes on the operations that make one.
    graph = replace(outcomes["sound"], text=outcomes["sound"].text.replace("f32[2,8]", "f32[<=2,8]"))
    assert violations(planted("sound"), graph) == ["It has a dynamic shape: pad and mask."]


def test_a_graph_that_cannot_be_traced_is_named(outcomes):
    assert outcomes["error"].code == "lowering_failed"
    assert "could not lower raises only" in str(outcomes["error"])


@pytest.mark.parametrize(("fault", "reason"), [("tanh_gelu", "approximate='tanh'"), ("host_fallback", "")])
def test_what_would_stop_neurons_tracer_stops_the_lowering(fault, reason):
    with pytest.raises(EngineError, match=f"could not lower {fault} only .*{reason}"):
        list(lower([planted(fault)]))


def test_neither_an_installed_sdk_nor_the_callers_variables_change_a_graph(outcomes, monkeypatch, tmp_path):
    (tmp_path / "libneuronxla.py").write_text("raise RuntimeError('torch-xla has started the SDK')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("XLA_USE_BF16", "1")
    monkeypatch.setenv("XLA_DISABLE_FUNCTIONALIZATION", "0")
    (graph,) = lower([planted("sound")])
    assert normalised(graph) == normalised(outcomes["sound"])


@pytest.mark.parametrize(
    ("fault", "flags", "status", "message"),
    [
        ("sort", [], 1, "has a sort"),
        ("sound", ["--kv-cache-tokens", "900000"], 2, "Lower --kv-cache-tokens (900000)"),
    ],
)
def test_the_command_prints_its_table_and_fails(
    outcomes, monkeypatch, capsys, tmp_path, fault, flags, status, message
):
    graph = replace(outcomes[fault], component="thinker")
    monkeypatch.setattr(lowering, "graph_spec", lambda *_: planted(fault))
    monkeypatch.setattr(lowering, "lower", lambda _: (each for each in [graph]))
    monkeypatch.setattr(lowering, "project", lambda *_: "")  # a planted graph makes no reply
    with pytest.raises(SystemExit) as stopped:
        main(["lower", str(write_real_config(tmp_path, "7b")), *flags])
    out, err = capsys.readouterr()
    assert stopped.value.code == status
    assert message in err
    assert out.splitlines()[1].split()[:2] == ["thinker", "only"]
    assert "of a core's 24 GB" in out


def test_the_command_refuses_a_component_that_the_checkpoint_lacks(capsys, tmp_path):
    thinker = {**REAL_SIZES["7b"]["thinker_config"], "model_type": "qwen2_5_omni_thinker"}
    (tmp_path / "config.json").write_text(json.dumps(thinker))
    with pytest.raises(SystemExit) as stopped:
        main(["lower", str(tmp_path), "--components", "talker"])
    assert stopped.value.code == 2
    assert "holds the Thinker alone, so it has no talker" in capsys.readouterr().err
