"""The forms that a checkpoint comes in, and those that are refused."""

import json
import shutil
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file, save_file

from qwen25_omni_neuron import Omni
from qwen25_omni_neuron.errors import InputError
from support.builds import user
from support.media import picture

QUESTION = user({"type": "image", "image": picture()}, "What is this?")
SPOKEN = {"voice": "Ethan", "max_new_tokens": 4, "max_speech_tokens": 5, "seed": 0}


def tokens(omni):
    return omni.generate(QUESTION, max_new_tokens=6).token_ids


def shards(folder):
    return sorted(folder.glob("*.safetensors"))


def change_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def test_a_thinker_saved_alone_writes_the_same_and_cannot_speak(reference, omni, build, tmp_path):
    reference.model.thinker.save_pretrained(tmp_path)
    reference.processor.save_pretrained(tmp_path)
    with Omni.load(build(tmp_path), progress=False) as alone:
        assert tokens(alone) == tokens(omni)
        with pytest.raises(InputError, match="Thinker alone") as refusal:
            alone.generate(QUESTION, **SPOKEN)
    assert refusal.value.code == "speech_unavailable"


def test_one_unsharded_file_gives_the_same_reply(copy, omni, build):
    files = shards(copy)
    assert len(files) > 1
    save_file({k: v for file in files for k, v in load_file(file).items()}, copy / "model.safetensors")
    for file in files:  # the stale index stays, as tools leave it
        file.unlink()
    with Omni.load(build(copy), progress=False) as single:
        reply, expected = single.generate(QUESTION, **SPOKEN), omni.generate(QUESTION, **SPOKEN)
    assert (reply.token_ids, reply.codes) == (expected.token_ids, expected.codes)
    assert reply.audio.tolist() == expected.audio.tolist()


def test_missing_voices_block_speech_only(copy, omni, build):
    (copy / "spk_dict.pt").unlink()
    with Omni.load(build(copy), progress=False) as mute:
        with pytest.raises(InputError, match=r"spk_dict\.pt, which is missing"):
            mute.generate(QUESTION, **SPOKEN)
        assert tokens(mute) == tokens(omni)


def test_voices_that_are_not_plain_tensors_are_refused(copy, build):
    voices = torch.load(copy / "spk_dict.pt")
    voices["Ethan"]["note"] = Fraction(1, 2)  # harmless, but only a full unpickler would build it
    torch.save(voices, copy / "spk_dict.pt")
    with Omni.load(build(copy), progress=False) as omni, pytest.raises(InputError, match="table of voices"):
        omni.generate(QUESTION, **SPOKEN)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-10])


def drop_a_tensor(folder):
    name = "talker.codec_head.weight"
    file = folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]
    save_file({key: value.clone() for key, value in load_file(file).items() if key != name}, file)


FAULTS = {
    "no folder": (shutil.rmtree, "missing_file", "no checkpoint folder"),
    "no config": (lambda at: (at / "config.json").unlink(), "missing_file", "no config.json"),
    "cut config": (lambda at: truncate(at / "config.json"), "damaged_checkpoint", "config.json"),
    "another model": (
        lambda at: change_config(at, lambda config: config.update(model_type="llama")),
        "wrong_checkpoint",
        "'llama'",
    ),
    "quantized": (
        lambda at: change_config(at, lambda config: config.update(quantization_config={"bits": 4})),
        "wrong_checkpoint",
        "quantized",
    ),
    "another size": (
        lambda at: change_config(at, lambda config: config["talker_config"].update(intermediate_size=101)),
        "wrong_checkpoint",
        r"101.*has it as.*100",
    ),
    "no tensor": (drop_a_tensor, "wrong_checkpoint", "codec_head.*lacks it"),
    "no index": (lambda at: (at / "model.safetensors.index.json").unlink(), "missing_file", "no weights"),
    "cut index": (lambda at: truncate(at / "model.safetensors.index.json"), "damaged_checkpoint", "index"),
    "no shard": (lambda at: shards(at)[1].unlink(), "missing_file", "model-00002"),
    "cut shard": (lambda at: truncate(shards(at)[1]), "damaged_checkpoint", "model-00002"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_checkpoint_is_refused_at_compile(fault, copy, build):
    spoil, code, message = FAULTS[fault]
    spoil(copy)
    with pytest.raises(InputError, match=message) as refusal:
        build(copy)
    assert refusal.value.code == code
