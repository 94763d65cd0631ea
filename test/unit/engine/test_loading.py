"""A compiled folder moves and takes other weights, and nothing stale or damaged in it runs."""

import json
import shutil
from contextlib import contextmanager

import pytest
from safetensors.torch import load_file, save_file

from qwen25_omni_neuron import Omni, compile_model
from qwen25_omni_neuron.errors import CompiledModelError, EngineError, InputError
from support.builds import user
from support.commands import follow
from support.media import picture

HELLO = user("Hello")
SPOKEN = {"voice": "Ethan", "max_new_tokens": 3, "max_speech_tokens": 3, "seed": 0}


@pytest.fixture
def folder(compiled, tmp_path):
    return shutil.copytree(compiled, tmp_path / "a copy")


@pytest.fixture
def weights(standin, tmp_path):
    return shutil.copytree(standin, tmp_path / "weights")


@contextmanager
def editing(path):
    data = json.loads(path.read_text())
    yield data
    path.write_text(json.dumps(data))


def answer(folder, messages=HELLO, weights=None, **options):
    with Omni.load(folder, weights=weights, progress=False) as omni:
        return omni.generate(messages, **{"max_new_tokens": 3, **options})


def refusal(kind, match, *arguments, **options):
    with pytest.raises(kind, match=match) as refused:
        answer(*arguments, **options)
    return refused.value


def rewrite_tensors(folder, change):
    tensors = {}
    for shard in folder.glob("*.safetensors"):
        tensors |= {name: tensor.clone() for name, tensor in load_file(shard).items()}
        shard.unlink()
    (folder / "model.safetensors.index.json").unlink()
    save_file(change(tensors), folder / "model.safetensors")


def test_a_renamed_copy_speaks_the_same_and_is_not_written_to(folder, omni):
    def state():
        return {path: path.stat().st_mtime_ns for path in (moved, *moved.rglob("*"))}

    moved = folder.rename(folder.with_name("renamed"))
    before = state()
    assert answer(moved, **SPOKEN).audio.tolist() == omni.generate(HELLO, **SPOKEN).audio.tolist()
    assert state() == before


@pytest.mark.parametrize(
    ("setting", "value", "named"),
    [
        ("tensor_parallel_size", 2, "tensor_parallel_size was 1 and is now 2"),
        ("dtype", "bfloat16", "dtype was float32 and is now bfloat16"),
        ("buckets", {"vision": [512]}, "vision graphs.*buckets was.*256.*is now.*512"),
        ("buckets", {"thinker_decode": [[4, 1024]]}, "thinker graphs.*buckets was"),
    ],
)
def test_a_changed_setting_is_named(setting, value, named, folder):
    with editing(folder / "manifest.json") as manifest:
        settings = manifest["settings"]
        settings[setting] = settings[setting] | value if setting == "buckets" else value
    assert refusal(CompiledModelError, named, folder).code == "stale_build"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("graphs.json", "{}"),
        ("graphs.json", None),
        *(("checksums.json", text) for text in ("{", "{}", "[1]", None)),
    ],
)
def test_damaged_graphs_never_run(name, text, folder):
    file = next(folder.glob(f"graphs/talker-*/{name}"))
    file.unlink()
    if text:
        file.write_text(text)
    assert refusal(CompiledModelError, "talker graphs", folder).code == "damaged_build"


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("", "damaged_build"),
        ('{"format_version": 1}', "damaged_build"),
        ('{"format_version": 2}', "newer_format"),
    ],
)
def test_a_manifest_that_cannot_be_read_is_refused(text, code, folder):
    (folder / "manifest.json").write_text(text)
    assert refusal(CompiledModelError, "manifest.json", folder).code == code


def test_files_that_change_after_loading_never_run(folder, standin):
    with Omni.load(folder, progress=False) as omni:
        next(folder.glob("graphs/vision-*/graphs.json")).write_text("{}")
        image = user({"type": "image", "image": picture()})
        with pytest.raises(CompiledModelError, match="has changed"):
            omni.generate(image)
        compile_model(standin, folder, buckets={"vision": [512]}, progress=False)
        with pytest.raises(EngineError, match="Load it again"):
            omni.generate(image)


@pytest.mark.parametrize("moved", [False, True])
def test_a_subset_says_how_to_add_the_rest(moved, weights, build, omni):
    subset = build(weights, components=["thinker"])
    place = weights.rename(weights.with_name("new place")) if moved else None
    if moved:
        refusal(InputError, "--weights", subset)
    expected = omni.generate(HELLO, **SPOKEN)
    assert answer(subset, weights=place).token_ids == omni.generate(HELLO, max_new_tokens=3).token_ids
    error = refusal(CompiledModelError, "needs talker and dit", subset, weights=place, **SPOKEN)
    assert error.code == "component_missing"
    follow(error)
    assert answer(subset, **SPOKEN).codes == expected.codes


def test_a_fine_tune_brings_its_weights_tokenizer_and_template(compiled, weights, omni):
    head = "thinker.lm_head.weight"
    rewrite_tensors(weights, lambda tensors: tensors | {head: -tensors[head]})
    base = omni.generate(HELLO, max_new_tokens=3)
    assert answer(compiled, weights=weights).token_ids != base.token_ids

    for file in weights.glob("chat_template.*"):
        file.unlink()
    (weights / "chat_template.jinja").write_text("<|im_start|>a b a b")
    plain = answer(compiled, weights=weights).usage.prompt_tokens
    assert plain < base.usage.prompt_tokens

    with editing(weights / "tokenizer.json") as tokenizer:
        tokenizer["normalizer"] = {"type": "Replace", "pattern": {"String": "a b a b"}, "content": "a"}
    assert answer(compiled, weights=weights).usage.prompt_tokens == 2 < plain


@pytest.mark.parametrize("config", ["of the Thinker", "of the whole model"])
def test_a_thinker_alone_borrows_speech_and_writes_without_it(
    config, weights, standin, build, omni, tmp_path
):
    tuned = shutil.copytree(standin, tmp_path / "tuned")
    prefix = "thinker." if config == "of the Thinker" else ""
    rewrite_tensors(
        tuned,
        lambda old: {name.removeprefix(prefix): old[name] for name in old if name.startswith("thinker.")},
    )
    (tuned / "spk_dict.pt").unlink()
    if prefix:
        thinker = json.loads((tuned / "config.json").read_text())["thinker_config"]
        (tuned / "config.json").write_text(json.dumps(thinker | {"model_type": "qwen2_5_omni_thinker"}))

    compiled, expected = build(weights), omni.generate(HELLO, **SPOKEN)
    assert answer(compiled, weights=tuned, **SPOKEN).audio.tolist() == expected.audio.tolist()
    shutil.rmtree(weights)
    assert answer(compiled, weights=tuned).token_ids == omni.generate(HELLO, max_new_tokens=3).token_ids
    assert refusal(InputError, "is gone", compiled, weights=tuned, **SPOKEN).code == "speech_unavailable"


@pytest.mark.parametrize(
    ("part", "key"), [("vision_config", "num_heads"), ("audio_config", "encoder_attention_heads")]
)
def test_another_head_count_with_equal_tensor_shapes_is_refused(part, key, compiled, weights):
    with editing(weights / "config.json") as config:
        heads = config["thinker_config"][part][key]
        config["thinker_config"][part][key] = heads // 2
    refusal(CompiledModelError, f"{key} was {heads} and is now {heads // 2}", compiled, weights=weights)


def test_a_half_downloaded_shard_is_refused_at_load(compiled, weights):
    shard = max(weights.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[: shard.stat().st_size // 2])
    with pytest.raises(InputError, match=shard.name):
        Omni.load(compiled, weights=weights, preload=False)
