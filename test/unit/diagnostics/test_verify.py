"""`verify` passes sound builds, and names the component that holds a planted fault."""

import json
from contextlib import closing
from dataclasses import replace

import pytest
import soundfile
import torch
from packaging.version import Version

from qwen25_omni_neuron.backends.pytorch.rank import Rank
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.cli.main import main
from qwen25_omni_neuron.diagnostics.reference import PREFIXES, load_reference
from qwen25_omni_neuron.diagnostics.verify import comparison, decoders, listening, verify_model
from qwen25_omni_neuron.diagnostics.verify.measures import errors
from qwen25_omni_neuron.diagnostics.verify.speech import speakers
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.progress import Progress
from support.builds import SMALL
from support.measures import snr_db

QUIET = Progress(False)


@pytest.fixture(autouse=True)
def short_sequences(monkeypatch):
    monkeypatch.setattr(decoders, "LONGEST", 160)  # still past the small builds' short cache


@pytest.fixture(scope="module")
def narrow(build, standin):
    return build(standin, dtype="bfloat16", speech_dtype="bfloat16")


def command(folder, report, *flags):
    with pytest.raises(SystemExit) as end:
        main(["verify", str(folder), "--report", str(report), *flags])
    return end.value.code


def verified(folder):
    with closing(Model(folder, QUIET)) as model:
        return verify_model(model, QUIET)


def tamper(monkeypatch, change):
    """`change(spec, bucket, outputs)` gives what each graph call returns."""
    load = Rank.load

    def tampered(rank, spec, *arguments):
        run = load(rank, spec, *arguments)
        return lambda call: call.trimmed(change(spec, call.bucket, run(replace(call, rows=None))))

    monkeypatch.setattr(Rank, "load", tampered)


@pytest.mark.parametrize("folder", ["compiled", "narrow"])
def test_a_sound_build_passes_in_every_bucket(request, folder, standin, tmp_path, capsys):
    folder = request.getfixturevalue(folder)
    assert command(folder, tmp_path / "report.json", "--json") == 0
    text = (tmp_path / "report.json").read_text()
    report = json.loads(text)
    assert report == json.loads(capsys.readouterr().out)
    assert [each["status"] for each in report["components"].values()] == ["passed"] * 6
    for name, recipe in report["recipes"].items():
        assert {check["case"] for check in report["components"][name]["checks"]} >= set(recipe["buckets"])
        repeated = [
            each["case"] for each in report["components"][name]["checks"] if each["output"] == "repeats"
        ]
        assert sorted(repeated) == sorted(recipe["buckets"])
    assert str(folder) not in text
    assert str(standin) not in text


@pytest.mark.parametrize(("amx", "case"), [(False, "host_float32"), (True, "host_bfloat16")])
def test_the_vocoder_is_judged_by_the_precision_that_this_cpu_gives_it(narrow, monkeypatch, amx, case):
    monkeypatch.setattr("qwen25_omni_neuron.components.protocol.has_amx", lambda: amx)
    monkeypatch.setattr(comparison, "CASES", {"vocoder": comparison.CASES["vocoder"]})
    (result,) = verified(narrow).results
    assert result.status == "passed"
    for check in result.checks:
        assert (check.case, check.reference_error is not None, check.error > 1e-4) == (case, amx, amx)


@pytest.mark.parametrize("name", comparison.CASES)
def test_a_wrong_weight_is_caught_in_bfloat16(narrow, monkeypatch, name):
    """One matrix reaches the build with its rows reversed."""
    wanted = (name, "dit") if name == "vocoder" else (name,)
    monkeypatch.setattr(comparison, "CASES", {k: v for k, v in comparison.CASES.items() if k in wanted})
    wrong = {
        "vision": "blocks.0.attn.k.weight",
        "audio": "layers.0.self_attn.k_proj.weight",
        "thinker": "model.layers.1.self_attn.k_proj.weight",
        "talker": "model.layers.1.self_attn.k_proj.weight",
        "dit": "transformer_blocks.1.attn.to_v.weight",
        "vocoder": "resblocks.0.convs1.0.weight",
    }[name]
    with closing(Model(narrow, QUIET)) as model, monkeypatch.context() as patch:
        files = type(model.checkpoint.tensors())
        read = files.read

        def faulty(self, key, *shape):
            return read(self, key, *shape).flip([0] if key == PREFIXES[name] + wrong else [])

        patch.setattr(files, "read", faulty)
        model.runner(name)
        patch.undo()
        assert verify_model(model, QUIET).first_failure == name


def test_a_fault_in_one_bucket_is_named_and_spreads_no_further(compiled, monkeypatch, tmp_path, capsys):
    def spoil(spec, bucket, outputs):
        hit = (spec.component, bucket) == ("thinker", "decode_1x1024")
        return tuple(each * torch.nan for each in outputs) if hit else outputs

    tamper(monkeypatch, spoil)
    assert command(compiled, tmp_path / "report.json") == 1
    printed = capsys.readouterr()
    assert "differs from transformers is thinker" in printed.err
    failed = {tuple(line.split()[:2]) for line in printed.out.splitlines() if "DIFFERS" in line}
    assert failed == {("thinker", "decode_1x1024")}
    assert json.loads((tmp_path / "report.json").read_text())["first_failure"] == "thinker"


def test_a_graph_that_is_wrong_only_after_another_components_is_named(
    build, standin, monkeypatch, tmp_path, capsys
):
    """Each component is compared by itself, so only the repeats put an encoder's call after a decoder's."""
    seen = []

    def race(spec, _bucket, outputs):
        overtaken = spec.component == "audio" and seen[-1:] == ["thinker"]
        seen.append(spec.component)
        return tuple(1.01 * each for each in outputs) if overtaken else outputs

    tamper(monkeypatch, race)
    monkeypatch.setattr(comparison, "HOST_ROUNDS", 3)
    assert command(build(standin, components=["thinker", "audio"]), tmp_path / "report.json") == 1
    printed = capsys.readouterr()
    assert "changes among calls of other graphs" in printed.err
    failed = [line.split() for line in printed.out.splitlines() if "DIFFERS" in line]
    assert failed and all((row[0], row[2]) == ("audio", "repeats,") for row in failed)


@pytest.mark.parametrize("shift", [0, 1])
def test_a_graph_that_draws_other_codes_than_the_host_is_named(build, standin, monkeypatch, shift):
    def shifted(_spec, bucket, outputs):
        return (outputs[0], outputs[1] + shift) if bucket.startswith("steps") else outputs

    tamper(monkeypatch, shifted)
    buckets = SMALL["buckets"] | {"talker_steps": [(2, 128)]}
    report = verified(build(standin, components=["talker"], buckets=buckets))
    failed = [line.split()[:2] for line in str(report).splitlines() if "DIFFERS" in line]
    assert failed == [["talker", "steps_2x128"]] * shift, str(report)


def test_a_silent_cast_fails_a_float32_build(build, standin, monkeypatch):
    tamper(monkeypatch, lambda _spec, _bucket, outputs: tuple(each.bfloat16() for each in outputs))
    report = verified(build(standin, components=["audio"]))
    assert [each.status for each in report.results] == ["skipped", "differs", *["skipped"] * 4]
    assert str(report).count("skipped: not compiled") == 5


def test_a_crash_is_reported_without_its_message(build, standin, monkeypatch):
    def crash(*_):
        raise RuntimeError("/home/private")

    tamper(monkeypatch, crash)
    report = verified(build(standin, components=["audio"]))
    assert report.first_failure == "audio"
    assert "audio chunks_2: not run" in str(report)
    assert "private" not in json.dumps(report.as_json())


def test_a_component_with_no_trusted_reference_does_not_pass(compiled, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(comparison, "CASES", {name: comparison.CASES[name] for name in ("dit", "vocoder")})
    monkeypatch.setattr("qwen25_omni_neuron.diagnostics.reference.TRANSFORMERS", Version("5.3.0"))
    assert command(compiled, tmp_path / "report.json") == 1
    report, printed = json.loads((tmp_path / "report.json").read_text()), capsys.readouterr()
    assert (report["passed"], report["first_failure"]) == (False, None)
    assert [each["status"] for each in report["components"].values()] == ["not_compared", "passed"]
    assert "NOT COMPARED" in printed.out
    assert "The dit was not compared: transformers 5.3.0" in printed.err


def test_listen_writes_each_quality_with_its_distance(compiled, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(comparison, "CASES", {})
    monkeypatch.setitem(listening.OPTIONS, "max_speech_tokens", 50)
    monkeypatch.setattr(speakers, "SPEECH_FACTOR", 0.02)
    folder = tmp_path / "new" / "sounds"
    assert command(compiled, tmp_path / "report.json", "--listen", str(folder)) == 0
    assert "live-streamed.wav" in capsys.readouterr().out
    distances = json.loads((tmp_path / "report.json").read_text())["listen"]
    names = [f"{quality}-{way}" for quality in ("high", "fast", "live") for way in ("whole", "streamed")]
    assert list(distances) == names
    sounds = {name: soundfile.read(folder / f"{name}.wav")[0] for name in ("reference", *names)}
    assert {len(each) for each in sounds.values()} == {49 * 480}
    assert distances["high-whole"]["snr_db"] > 60
    for name in ("fast-whole", "live-streamed"):
        assert distances[name]["snr_db"] == pytest.approx(snr_db(sounds[name], sounds["reference"]), abs=0.5)
        assert distances[name]["spectral_db"] > 10 * distances["high-whole"]["spectral_db"]


def test_spectral_distance_sees_loudness_and_not_phase():
    sound = torch.randn(24000, generator=torch.Generator().manual_seed(0))
    assert listening.spectral_distance_db(-sound, sound) == 0
    assert listening.spectral_distance_db(2 * sound, sound) == pytest.approx(6.02, abs=0.01)


def test_listen_is_refused_before_any_work_if_it_cannot_be_done(build, standin, compiled, tmp_path, capsys):
    report = tmp_path / "report.json"
    assert command(build(standin, components=["audio"]), report, "--listen", str(tmp_path)) != 0
    assert "needs thinker and talker and dit" in capsys.readouterr().err
    assert command(compiled, report, "--listen", str(compiled / "manifest.json" / "sounds")) == 2
    assert "Cannot write into" in capsys.readouterr().err
    assert not report.exists()


def test_an_unwritable_report_is_refused_before_any_work(tmp_path, capsys):
    assert command(tmp_path / "absent", tmp_path / "absent" / "report.json") == 2
    assert "Cannot write" in capsys.readouterr().err


def test_nxdi_errors_ignore_a_shift_and_scale_by_the_largest_logit():
    expected = torch.linspace(20, -20, 8001)[None]
    actual = expected + 7
    actual[0, 20] += 1
    found = errors("logits", actual, expected)
    assert found["top 5"] < 1e-4
    assert found["top 50"] == pytest.approx(1 / 20, rel=1e-2)


def test_the_reference_is_what_from_pretrained_loads_and_is_freed(standin, reference):
    for name, prefix in PREFIXES.items():
        whole = reference.model.get_submodule(prefix.rstrip("."))
        theirs = dict([*whole.named_parameters(), *whole.named_buffers()])
        with load_reference(open_checkpoint(standin), name) as module:
            for key, tensor in [*module.named_parameters(), *module.named_buffers()]:
                assert torch.equal(tensor, theirs[key]), key
        assert all(parameter.is_meta for parameter in module.parameters())
