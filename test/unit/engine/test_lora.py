"""Adapters that the real peft library saved, against what peft makes of them when it loads them."""

import copy
import json
import shutil
from contextlib import closing

import pytest
import torch
from click.testing import CliRunner
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from qwen25_omni_neuron import EngineError, InputError, Omni
from qwen25_omni_neuron.checkpoint.lora import Adapter
from qwen25_omni_neuron.cli.commands.run import run
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.progress import Progress
from support.adapters import save_adapter
from support.builds import user
from support.media import write_picture, write_wav
from support.saved_forms import stored_tensors, version_5_name

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:The following rank_pattern")

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ENCODERS = "vit.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"

# What peft is given, and its options.
ADAPTERS = {
    "plain": ("thinker", {"target_modules": ["q_proj", "v_proj"]}),
    "every kind of layer": (
        "whole",
        {
            "target_modules": r"t(hin|al)ker.*(proj|embed_tokens|_head|conv\d|fc\d|attn\.[qkv]|mlp\.[02])",
            "use_rslora": True,
            "rank_pattern": {r"^talker\..*k_proj": 2, "conv1": 3},
            "alpha_pattern": {"thinker.lm_head": 3},
        },
    ),
    "patterns": (
        "thinker",
        {
            "target_modules": "all-linear",
            "rank_pattern": {"proj": 2, r"layers\.1\..*": 6, "^q_proj": 7},
            # They overlap, and peft's file has them in the other order.
            "alpha_pattern": {"v_proj": 1, "0.self_attn.v_proj": 20, "^model.*(up|down)_proj": 2.5},
        },
    ),
    "some layers": (
        "whole",
        {
            "target_modules": ["q_proj", "o_proj"],
            "exclude_modules": r"talker.*o_proj",
            "layers_to_transform": [0],
            "layers_pattern": "layers",
            "bias": "lora_only",
        },
    ),
    "whole tensors": (
        "thinker",
        {
            "target_modules": ["q_proj", "embed_tokens"],
            "modules_to_save": ["lm_head", "merger"],
            "bias": "all",
        },
    ),
}


def part_of(model, root):
    return model.thinker if root == "thinker" else model


@pytest.fixture(scope="module")
def adapters(reference, tmp_path_factory):
    return {
        case: save_adapter(part_of(reference.model, root), tmp_path_factory.mktemp("lora"), **options)
        for case, (root, options) in ADAPTERS.items()
    }


@pytest.fixture
def adapter(adapters, tmp_path):
    """A copy to spoil."""
    return shutil.copytree(adapters["plain"], tmp_path / "adapter")


def with_peft(reference, adapters, case):
    """The reference with the adapter beside its weights, and peft's handle on it."""
    adapted = copy.copy(reference)
    adapted.model = copy.deepcopy(reference.model)
    return adapted, PeftModel.from_pretrained(part_of(adapted.model, ADAPTERS[case][0]), adapters[case])


def refusal(compiled, folder):
    with pytest.raises(InputError) as caught:
        Omni.load(compiled, lora=folder, preload=False, progress=False)
    assert str(folder) in str(caught.value)
    return caught.value


@pytest.mark.parametrize("case", ADAPTERS)
def test_every_tensor_equals_that_of_pefts_merge(reference, adapters, compiled, case):
    adapted, peft = with_peft(reference, adapters, case)
    peft.merge_and_unload()
    before, changed = reference.model.state_dict(), 0
    with closing(Model(compiled, Progress(False), lora=adapters[case])) as model:
        tensors = model.weights.source("talker").tensors()
        for name, expected in adapted.model.state_dict().items():
            merged = tensors.read(name, *expected.shape).float()
            torch.testing.assert_close(merged, expected, rtol=1e-6, atol=1e-6, msg=name)
            changed += not torch.equal(expected, before[name])
    assert changed


@pytest.mark.parametrize(("case", "ranks"), [("every kind of layer", 2), ("whole tensors", 1)])
def test_the_reply_equals_that_of_peft_unmerged(reference, adapters, build, standin, tmp_path, case, ranks):
    messages = user(
        {"type": "image", "image": str(write_picture(tmp_path / "a.png"))},
        {"type": "audio", "audio": str(write_wav(tmp_path / "a.wav"))},
        "What is this?",
    )
    options = {"voice": "Ethan", "seed": 0, "max_new_tokens": 6, "max_speech_tokens": 8}
    expected = with_peft(reference, adapters, case)[0].speak(messages, **options)
    compiled = build(standin, tensor_parallel_size=ranks)
    with Omni.load(compiled, lora=adapters[case], progress=False) as omni:
        reply = omni.generate(messages, speech_temperature=0, **options)
    assert (reply.token_ids, reply.codes) == (expected.token_ids, expected.codes)
    assert reply.token_ids != reference.speak(messages, **options).token_ids


def test_the_command_takes_an_adapter(reference, adapters, compiled):
    flags = ["--lora", str(adapters["patterns"]), "--prompt", "Hello.", "--max-new-tokens", "6", "--json"]
    printed = CliRunner().invoke(run, [str(compiled), *flags], catch_exceptions=False).stdout
    expected = with_peft(reference, adapters, "patterns")[0].tokens(user("Hello."), 6)
    assert json.loads(printed)["token_ids"] == expected != reference.tokens(user("Hello."), 6)


def test_a_thinker_alone_speaks_with_the_adapted_talker(reference, adapters, compiled, standin, tmp_path):
    weights = shutil.copytree(standin, tmp_path / "thinker", ignore=shutil.ignore_patterns("model*"))
    reference.model.thinker.save_pretrained(weights)
    merged = with_peft(reference, adapters, "every kind of layer")[1].merge_and_unload().state_dict()
    with closing(
        Model(compiled, Progress(False), weights=weights, lora=adapters["every kind of layer"])
    ) as model:
        for part, name in [("thinker", "thinker.lm_head.weight"), ("talker", "talker.codec_head.weight")]:
            ours = model.weights.source(part).tensors().read(name, *merged[name].shape)
            torch.testing.assert_close(ours, merged[name])


def test_a_small_update_survives_bfloat16_weights(adapter):
    factors = load_file(adapter / WEIGHTS)
    save_file({A: factors[A] / 1000, B: factors[B]}, adapter / WEIGHTS)
    update = 2 * factors[B] @ factors[A] / 1000
    weight = torch.ones_like(update, dtype=torch.bfloat16)
    merged = Adapter(adapter).apply("thinker.model.layers.0.self_attn.q_proj.weight", weight)
    assert update.abs().max() > 1e-5
    torch.testing.assert_close(merged - 1, update, rtol=0, atol=2e-7)


@pytest.mark.parametrize(
    ("option", "value", "code", "words"),
    [
        ("peft_type", "IA3", "unsupported_adapter", "IA3"),
        ("use_dora", True, "unsupported_adapter", "use_dora"),
        ("lora_bias", True, "unsupported_adapter", "lora_bias"),
        ("init_lora_weights", "pissa", "unsupported_adapter", "pissa"),
        ("layer_replication", [[0, 2]], "unsupported_adapter", "layer_replication"),
        ("alora_invocation_tokens", [0], "unsupported_adapter", "alora"),
        ("trainable_token_indices", [0], "unsupported_adapter", "trainable_token_indices"),
        ("an_option_of_next_year", True, "unsupported_adapter", "next_year"),
        ("r", 5, "wrong_adapter", "call for [5,"),
        ("r", 0, "damaged_adapter", "rank"),
        ("lora_alpha", "8", "damaged_adapter", CONFIG),
        ("alpha_pattern", {"(": 1}, "damaged_adapter", CONFIG),
        ("target_modules", "(", "damaged_adapter", CONFIG),
        ("target_modules", ["v_proj"], "damaged_adapter", "does not target"),
        ("exclude_modules", ["q_proj"], "damaged_adapter", "does not target"),
        ("layers_to_transform", 0, "damaged_adapter", "does not target"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(compiled, adapter, option, value, code, words):
    config = json.loads((adapter / CONFIG).read_text())
    (adapter / CONFIG).write_text(json.dumps({**config, option: value}))
    error = refusal(compiled, adapter)
    assert error.code == code
    assert words in str(error)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda saved: {}, "no tensors"),
        (lambda saved: {A: saved[A]}, f"lacks {B}"),
        (lambda saved: {**saved, A: saved[A] * torch.nan}, "finite"),
        (lambda saved: {**saved, f"{QUERY}.lora_magnitude_vector": torch.ones(4)}, "magnitude"),
        (lambda saved: {**saved, "lm_head.weight": torch.ones(4)}, "no part"),
        (lambda saved: {**saved, "base_model.model.score.weight": torch.ones(4)}, "not there"),
        (lambda saved: {**saved, "base_model.model.lm_head.weight": torch.ones(4, 4)}, "is [4, 4]"),
    ],
)
def test_a_tensor_that_cannot_be_merged_is_refused(compiled, adapter, spoil, words):
    save_file(spoil(load_file(adapter / WEIGHTS)), adapter / WEIGHTS)
    assert words in str(refusal(compiled, adapter))


def test_an_adapter_of_another_model_or_part_is_refused(reference, reference_of, compiled, tmp_path):
    for name, model, target, code in [
        ("3b", reference_of("3b").model, "k_proj", "wrong_adapter"),
        ("talker", reference.model.talker, "k_proj", "wrong_adapter"),
        ("token2wav", reference.model, "to_q", "unsupported_adapter"),
    ]:
        assert refusal(compiled, save_adapter(model, tmp_path / name, target_modules=[target])).code == code


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_a_cut_or_missing_file_is_named(compiled, adapter, name):
    (adapter / name).write_bytes((adapter / name).read_bytes()[:-9])
    assert refusal(compiled, adapter).code == "damaged_adapter"
    (adapter / name).unlink()
    error = refusal(compiled, adapter)
    assert error.code == "missing_file"
    assert name in str(error)


def test_an_adapter_saved_over_is_not_mixed_with_the_loaded_one(compiled, adapters, adapter):
    with Omni.load(compiled, lora=adapter, preload=False, progress=False) as omni:
        shutil.copy(adapters["patterns"] / WEIGHTS, adapter)
        with pytest.raises(EngineError, match="has changed since"):
            omni.generate(user("Hello."), max_new_tokens=1)


def test_an_adapter_trained_under_transformers_5_merges_the_same(adapters, standin, tmp_path):
    original = adapters["every kind of layer"]
    renamed = shutil.copytree(original, tmp_path / "renamed")
    save_file({version_5_name(k): v for k, v in load_file(original / WEIGHTS).items()}, renamed / WEIGHTS)
    first, second = Adapter(original), Adapter(renamed)
    changed = set()
    for name, weight in stored_tensors(standin).items():
        assert torch.equal(second.apply(name, weight), first.apply(name, weight)), name
        changed |= {name.split(".")[1]} if second.apply(name, weight) is not weight else set()
    assert {"model", "visual", "audio_tower"} <= changed


def save_encoders(model, folder):
    """Trains the encoders a little, and saves them as ms-swift's lora_llm tuner does."""
    trained = {
        name: parameter.data.add_(0.05 * torch.randn_like(parameter))
        for name, parameter in model.named_parameters()
        if ".visual." in name or ".audio_tower." in name
    }
    save_file(trained, folder / ENCODERS)


@pytest.mark.parametrize("root", ["whole", "thinker"])
def test_encoders_saved_beside_the_adapter_are_used(reference, compiled, tmp_path, root):
    adapted = copy.copy(reference)
    adapted.model = copy.deepcopy(reference.model)
    options = LoraConfig(target_modules=r"(thinker\.)?model\.layers.*q_proj", init_lora_weights=False)
    torch.manual_seed(0)
    peft = get_peft_model(part_of(adapted.model, root), options)
    peft.save_pretrained(tmp_path / "swift", save_embedding_layers=False)
    image = {"type": "image", "image": str(write_picture(tmp_path / "a.png"))}
    messages = user(image, {"type": "audio", "audio": str(write_wav(tmp_path / "a.wav"))}, "What is this?")
    adapter_alone = adapted.tokens(messages, 6)
    save_encoders(peft, tmp_path / "swift")
    with Omni.load(compiled, lora=tmp_path / "swift", progress=False) as tuned:
        assert (
            tuned.generate(messages, max_new_tokens=6).token_ids
            == adapted.tokens(messages, 6)
            != adapter_alone
        )


def test_encoders_that_cannot_be_used_are_refused(compiled, adapter):
    save_file({"base_model.model.visual.merger.ln_q.weight": torch.ones(3)}, adapter / ENCODERS)
    assert f"{ENCODERS} does not fit" in str(refusal(compiled, adapter))
    (adapter / ENCODERS).write_bytes((adapter / ENCODERS).read_bytes()[:-4])
    assert f"{ENCODERS} cannot be used" in str(refusal(compiled, adapter))


@pytest.mark.parametrize("name", ["non_lora_trainables.bin", "mm_projector.pt", "extra.safetensors"])
def test_other_trained_weights_are_refused(compiled, adapter, name):
    save = save_file if name.endswith(".safetensors") else torch.save
    save({"base_model.model.visual.merger.ln_q.weight": torch.ones(64)}, adapter / name)
    error = refusal(compiled, adapter)
    assert error.code == "unsupported_adapter"
    assert f"would be ignored: {name}." in str(error)


def test_a_trainers_state_is_not_taken_for_weights(compiled, adapter):
    (adapter / "checkpoint-500").mkdir()
    for name in [
        *("optimizer.pt", "optimizer.bin", "scheduler.pt", "scaler.pt", "training_args.bin"),
        *("rng_state.pth", "rng_state_3.pth", "pytorch_model_fsdp.bin", "spk_dict.pt", "adapter_model.bin"),
        *(f"checkpoint-500/{ENCODERS}", f"._{WEIGHTS}"),
    ]:
        torch.save({"state": torch.ones(2)}, adapter / name)
    torch.save({}, adapter / "non_lora_trainables.bin")
    Omni.load(compiled, lora=adapter, preload=False, progress=False).close()


def test_an_adapter_is_not_taken_for_weights(compiled, adapter):
    with pytest.raises(InputError, match="give it as --lora"):
        Omni.load(compiled, weights=adapter, progress=False)
