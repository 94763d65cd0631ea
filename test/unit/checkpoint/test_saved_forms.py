"""Checkpoints as transformers 5 saves them, and what `save_pretrained` leaves out."""

import shutil
from contextlib import closing

import pytest
import torch
from transformers import Qwen2_5OmniThinkerForConditionalGeneration
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import Qwen2_5OmniDiTRotaryEmbedding

from qwen25_omni_neuron import InputError, Omni
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.diagnostics.reference import load_reference
from qwen25_omni_neuron.diagnostics.verify.decoders import thinker_cases
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.weights.fingerprints import fingerprint
from qwen25_omni_neuron.progress import Progress
from qwen25_omni_neuron.standin import write_standin
from support.builds import user
from support.media import picture
from support.saved_forms import FREQUENCIES, editing, save_as_version_5, stored_tensors

QUESTION = user(
    {"type": "image", "image": picture()},
    {"type": "audio", "audio": torch.arange(8000).sin().numpy()},
    "What is <|im_start|> this?",
)
SPOKEN = {"voice": "Ethan", "max_new_tokens": 4, "max_speech_tokens": 5, "seed": 0}
SECTIONS = {
    "Thinker": lambda config: config["thinker_config"]["text_config"],
    "Talker": lambda config: config["talker_config"],
    "vision encoder": lambda config: config["thinker_config"]["vision_config"],
    "DiT": lambda config: config["token2wav_config"]["dit_config"],
}


def frequencies(model):
    return model.weights.source("dit").tensors().read(FREQUENCIES, 8)


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("thinker_alone", [False, True])
def test_a_save_gives_the_same_reply_and_fingerprints(
    copy, standin, compiled, omni, thinker_alone, original_names
):
    save_as_version_5(copy, thinker_alone=thinker_alone, original_names=original_names)
    with Omni.load(compiled, weights=copy, progress=False) as saved:
        reply, expected = saved.generate(QUESTION, **SPOKEN), omni.generate(QUESTION, **SPOKEN)
    assert (reply.token_ids, reply.codes) == (expected.token_ids, expected.codes)
    assert reply.audio.tolist() == expected.audio.tolist()
    for encoder in ("vision", "audio"):
        assert fingerprint(open_checkpoint(copy), encoder) == fingerprint(open_checkpoint(standin), encoder)


def test_verify_has_a_reference_and_cases_for_a_save(copy, compiled, reference):
    save_as_version_5(copy, original_names=False)
    ids = torch.arange(20)[None]
    with closing(Model(compiled, Progress(False), weights=copy)) as model:
        assert thinker_cases(model, {})
        with load_reference(model.weights.source("thinker"), "thinker") as thinker:
            logits = thinker.lm_head(thinker.model(ids).last_hidden_state)
        with load_reference(model.weights.source("dit"), "dit") as dit:
            assert torch.equal(dit.rotary_embed.inv_freq, reference.model.state_dict()[FREQUENCIES])
    torch.testing.assert_close(logits, reference.model.thinker(ids).logits)


def test_a_standin_like_a_save_is_the_model_that_transformers_4_reads(copy, standin, tmp_path):
    write_standin(tmp_path / "like", like=save_as_version_5(copy))
    assert open_checkpoint(tmp_path / "like").config == open_checkpoint(standin).config
    thinker = Qwen2_5OmniThinkerForConditionalGeneration.from_pretrained(tmp_path / "like")
    assert thinker.config.text_config.rope_theta == 100
    assert not torch.equal(thinker.lm_head.weight, thinker.model.embed_tokens.weight)


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("part", SECTIONS)
def test_rotary_scaling_is_refused_by_name(copy, part, key):
    with editing(save_as_version_5(copy) / "config.json") as config:
        section = SECTIONS[part](config)
        section[key] = section["rope_parameters"] | {"rope_type": "yarn", "factor": 4.0}
    with pytest.raises(InputError, match=f"the {part} has 'yarn'"):
        open_checkpoint(copy)


@pytest.mark.parametrize("part", ["vision encoder", "DiT"])
def test_another_base_is_refused_where_the_base_is_fixed(copy, part):
    with editing(save_as_version_5(copy) / "config.json") as config:
        SECTIONS[part](config)["rope_parameters"]["rope_theta"] = 500
    with pytest.raises(InputError, match=f"the {part} has rope_theta 500"):
        open_checkpoint(copy)


def test_frequencies_that_no_checkpoint_has_are_computed_as_transformers_does(copy, standin, build, capsys):
    with closing(Model(build(save_as_version_5(copy)), Progress(False))) as model:
        computed = frequencies(model)
    torch.testing.assert_close(computed, Qwen2_5OmniDiTRotaryEmbedding(16).inv_freq, rtol=2e-7, atol=0)
    assert not torch.allclose(computed, stored_tensors(standin)[FREQUENCIES])
    assert "Warning" not in capsys.readouterr().err


def test_a_fine_tunes_own_voices_win(copy, compiled):
    voices = torch.load(copy / "spk_dict.pt")
    torch.save({"Mine": voices["Ethan"]}, copy / "spk_dict.pt")
    with closing(Model(compiled, Progress(False), weights=copy)) as model:
        assert list(model.weights.voices) == ["Mine"]


def test_without_the_compiled_checkpoint_only_the_voices_are_missed(copy, standin, build, tmp_path, capsys):
    compiled, tuned = build(copy), save_as_version_5(shutil.copytree(standin, tmp_path / "tuned"))
    shutil.rmtree(copy)
    with Omni.load(compiled, weights=tuned, progress=False) as omni:
        assert omni.generate(QUESTION, max_new_tokens=2).token_ids
        with pytest.raises(InputError, match=r"has no spk_dict\.pt.*Copy that file"):
            omni.generate(QUESTION, **SPOKEN)
        shutil.copy(standin / "spk_dict.pt", tuned)
        assert omni.generate(QUESTION, **SPOKEN).audio.any()
    assert "are computed instead" in capsys.readouterr().err
