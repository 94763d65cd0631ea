"""`Omni.encode`, and its results passed back."""

import shutil
import threading

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from qwen25_omni_neuron import InputError, Omni
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.components.calls import complete
from qwen25_omni_neuron.engine.channels import Channel
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.engine.stages.encoders import Encoding, embed_prompt
from qwen25_omni_neuron.engine.weights.fingerprints import fingerprint
from support.builds import user
from support.media import picture, sound, write_video
from support.spying import graph_calls

IMAGE = {"type": "image", "image": picture(seed=41)}


def given(source, kind="image"):
    return user({"type": f"{kind}_embeds", f"{kind}_embeds": source}, "What is it?")


def changed_copy(checkpoint, folder, change):
    shutil.copytree(checkpoint, folder)
    for shard in folder.glob("*.safetensors"):
        save_file({name: change(name, values.clone()) for name, values in load_file(shard).items()}, shard)
    return folder


@pytest.fixture(scope="module")
def saved(omni, tmp_path_factory):
    path = tmp_path_factory.mktemp("embedding") / "a.safetensors"
    omni.encode(IMAGE).save(path)
    return path


@pytest.fixture(scope="module")
def thinker_only(build, standin):
    return build(standin, components=["thinker"], dtype="bfloat16")


@pytest.mark.parametrize(
    ("kind", "use_sound"), [("image", False), ("audio", False), ("video", False), ("video", True)]
)
def test_an_embedding_gives_the_same_rows_and_reply_without_an_encoder(omni, tmp_path, kind, use_sound):
    video = write_video(tmp_path / "a.mp4", 2.3, sound_seconds=2.3)
    item = {"type": kind, kind: {"image": picture(), "audio": sound(), "video": video}[kind]}
    item |= {"max_pixels": 6272} if kind == "video" else {}
    options = {"use_audio_in_video": use_sound, "max_new_tokens": 6}
    embedding = omni.encode(item, use_audio_in_video=True)
    embedding.save(path := tmp_path / "a.safetensors")

    def run(messages):
        prompt = omni.engine.model.prompts.build(messages, **options)
        encodings = [Encoding(omni.engine.model, span.modality, span.media, None) for span in prompt.spans]
        complete(embed_prompt(Request(print), omni.engine.model, prompt, encodings, rows := Channel()))
        return omni.generate(messages, **options), prompt.positions, rows.items[0]

    expected, *inputs = run(user(item, "What is it?"))
    omni.engine.model.media_cache.clear()  # or it would hide a call
    for source in (embedding, path, path.read_bytes()):
        with graph_calls(omni, "vision", "audio") as calls:
            reply, *same_inputs = run(given(source, kind))
        assert not calls and reply.token_ids == expected.token_ids
        assert len(reply.warnings) == len(expected.warnings)
        assert all(map(torch.equal, inputs, same_inputs))


def test_the_scheduler_runs_the_encoder_and_its_cache_is_not_exposed(omni):
    item, threads = {"type": "image", "image": picture(seed=42)}, set()
    with graph_calls(omni, "vision", before=lambda *_: threads.add(threading.current_thread().name)):
        omni.encode(item).tensors["vision"].zero_()
    assert threads == {"qwen25-omni-engine"}
    assert omni.encode(item).tensors["vision"].any()


def test_the_file_is_as_documented(saved):
    with safe_open(saved, "pt") as file:
        metadata, values = file.metadata(), file.get_tensor("vision")
    assert len(metadata.pop("vision_fingerprint")) == 64
    assert metadata == {
        "format": "qwen25-omni-embedding",
        "format_version": "1",
        "modality": "image",
        "grid": "[1, 3, 4]",
        "seconds_per_pair": "0.0",
    }
    assert (len(values), values.dtype) == (12, torch.float32)


def test_a_moved_fine_tune_in_another_dtype_needs_no_compiled_encoder(thinker_only, standin, saved, tmp_path):
    def tune(name, values):
        return (values if ".visual." in name else values * 0.9).float()

    with Omni.load(
        thinker_only, weights=changed_copy(standin, tmp_path / "m", tune), progress=False
    ) as tuned:
        assert tuned.generate(given(saved), max_new_tokens=1).usage.prompt_tokens_details.image_tokens == 12


def test_another_encoders_file_is_refused(thinker_only, standin, saved, tmp_path):
    def tune(name, values):
        return values * 1.1 if name == "thinker.visual.blocks.0.attn.q.weight" else values

    folder = changed_copy(standin, tmp_path / "m", tune)
    with (
        Omni.load(thinker_only, weights=folder, preload=False, progress=False) as tuned,
        pytest.raises(InputError, match="another model's vision encoder"),
    ):
        tuned.generate(given(saved))
    assert len({fingerprint(open_checkpoint(each), "audio") for each in (standin, folder)}) == 1


@pytest.mark.parametrize(
    ("change", "metadata", "cause"),
    [
        (lambda values: values[:, :-1], {}, "width"),
        (lambda values: values[:-1], {}, "grid"),
        (lambda values: values * torch.nan, {}, "NaN"),
        (lambda values: values.int(), {}, "floats"),
        (torch.clone, {"format_version": "2"}, "Upgrade"),
        (torch.clone, {"format": "pt"}, "not an embedding file"),
        (torch.clone, {"modality": "video"}, "made from video"),
        (torch.clone, {"grid": "[1, -3, -4]"}, "grid"),
        (torch.clone, {"grid": "12"}, "damaged"),
        (torch.clone, {"seconds_per_pair": "nan"}, "seconds_per_pair"),
    ],
)
def test_a_wrong_file_is_refused(omni, saved, tmp_path, change, metadata, cause):
    with safe_open(saved, "pt") as file:
        tensors = {"vision": change(file.get_tensor("vision")).contiguous()}
        save_file(tensors, tmp_path / "bad", file.metadata() | metadata)
    with pytest.raises(InputError, match=f"bad'.*{cause}") as caught:
        omni.generate(given(tmp_path / "bad"))
    assert caught.value.code == "invalid_embedding"


def test_other_sources_and_items_are_refused(omni, saved):
    for source in (saved.read_bytes()[:-9], saved.read_bytes()[:20], b"junk" * 9, torch.zeros(12, 8)):
        with pytest.raises(InputError, match="image embedding at messages"):
            omni.generate(given(source))
    with pytest.raises(InputError, match="Only media"):
        omni.encode({"type": "text", "text": "Hi"})
