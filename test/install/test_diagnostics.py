"""`verify`, `bench` and `lower` on transformers 5 and the newest PyTorch."""

import json
from contextlib import closing

import pytest
import torch
from click.testing import CliRunner

from qwen25_omni_neuron.cli.main import cli, main
from qwen25_omni_neuron.diagnostics.bench import decode, machine
from qwen25_omni_neuron.diagnostics.reference import load_reference
from qwen25_omni_neuron.diagnostics.verify import decoders, verify_model
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.progress import Progress


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_verify_compares_every_component(build, standin, dtype, monkeypatch):
    monkeypatch.setattr(decoders, "LONGEST", 160)
    with closing(Model(build(standin, dtype=dtype, speech_dtype=dtype), Progress(False))) as model:
        report = verify_model(model, model.progress)
    assert [each.status for each in report.results] == ["passed"] * 6, report


def test_bench_has_its_baselines(compiled, monkeypatch):
    monkeypatch.setattr(machine, "MATMUL_SHAPES", [(8, 64, 64)])
    monkeypatch.setattr(machine, "STREAMED_BYTES", 1 << 20)
    flags = ["--only", "speech,decode", "--speech-seconds", "0.3", "--against", "transformers"]
    printed = CliRunner().invoke(cli, ["bench", str(compiled), *flags, "--json"], catch_exceptions=False)
    rows = {row["work"]: row for row in json.loads(printed.stdout)["rows"]}
    assert all(row["baseline_seconds"] > 0 for row in rows.values())
    assert {"Thinker decode", "Talker decode"} <= rows.keys()
    assert rows["Token2Wav, high"]["snr_db"] > 60


@pytest.mark.parametrize("name", ["thinker", "talker"])
def test_the_baseline_decodes_from_its_cache(compiled, name):
    with closing(Model(compiled, Progress(False))) as model, load_reference(model.checkpoint, name) as module:
        ours, theirs = decode.our_feed(model, name), decode.their_feed(model, name, module)
        for rows in [(0, 32), (32, 33)]:
            torch.testing.assert_close(ours(*rows), theirs(*rows), atol=1e-3, rtol=1e-3)


def test_lower_says_what_it_needs(standin, capsys):
    with pytest.raises(SystemExit) as end:
        main(["lower", str(standin)])
    assert end.value.code != 0
    assert "torch-xla 2.9, which does not run on this PyTorch" in capsys.readouterr().err
