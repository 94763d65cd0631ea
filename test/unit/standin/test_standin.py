import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    LlamaConfig,
    Qwen2_5OmniForConditionalGeneration,
    Qwen2_5OmniProcessor,
    Qwen2_5OmniTalkerConfig,
    Qwen2_5OmniThinkerConfig,
)
from transformers.utils.chat_template_utils import render_jinja_template

from qwen25_omni_neuron.checkpoint.config import parse_config
from qwen25_omni_neuron.checkpoint.tensors import TensorFiles
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.progress import Progress
from qwen25_omni_neuron.standin import write_standin
from qwen25_omni_neuron.standin.config import cut_depth
from qwen25_omni_neuron.standin.plan import plan_like, tiny_plan
from qwen25_omni_neuron.standin.template import CHATML, with_media
from qwen25_omni_neuron.standin.weights import empty_model
from support.shared import real_checkpoint

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADS = {"7b": [(28, 4), (12, 4)], "3b": [(16, 2), (14, 2)]}


@pytest.fixture(scope="module", params=["7b", "3b"])
def tiny(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("standin") / request.param
    write_standin(folder, layout=request.param)
    return folder


def load(folder):
    # The Omni class cannot return a loading report, so its parent's method is asked for one.
    whole = Qwen2_5OmniForConditionalGeneration
    model, report = super(whole, whole).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    model.load_speakers(folder / "spk_dict.pt")
    return model, Qwen2_5OmniProcessor.from_pretrained(folder)


def read_json(path):
    return json.loads(path.read_text())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_transformers_answers_and_speaks(tiny):
    model, processor = load(tiny)
    items = [{"type": kind} for kind in ("image", "audio", "video")] + [{"type": "text", "text": "What?"}]
    random = np.random.default_rng(0)
    inputs = processor(
        text=processor.apply_chat_template([{"role": "user", "content": items}], add_generation_prompt=True),
        images=[Image.fromarray(random.integers(0, 255, (84, 140, 3), dtype=np.uint8))],
        videos=[random.integers(0, 255, (2, 56, 56, 3), dtype=np.uint8)],
        audio=[random.normal(0, 0.1, 8000).astype(np.float32)],
        return_tensors="pt",
    )
    torch.manual_seed(0)
    tokens, wave = model.generate(
        **inputs, speaker="Ethan", thinker_max_new_tokens=8, talker_max_new_tokens=13
    )
    reply = tokens[0, inputs.input_ids.shape[1] :]
    assert len(reply) == 8 and reply.max() < processor.tokenizer.vocab_size
    assert wave.numel() == 12 * 480
    assert wave.std() > 0.005 and wave.abs().max() < 1


def test_layout_is_the_real_one(tiny):
    sizes = parse_config(read_json(tiny / "config.json"), "tiny")
    decoders = (sizes.thinker, sizes.speech.talker)
    assert [(part.num_attention_heads, part.num_key_value_heads) for part in decoders] == HEADS[tiny.name]
    assert (sizes.speech.talker.mrope_section[2] == 0) == (tiny.name == "3b")
    assert len(list(tiny.glob("*.safetensors"))) > 1
    files = TensorFiles(tiny)
    for name, shape in files.shapes().shapes.items():
        assert files.read(name, *shape).dtype == (torch.float32 if "token2wav" in name else torch.bfloat16)


def test_tokenizer_keeps_any_text_and_shortens_the_system_prompt(tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    text = "Grüße , 世界 🦆\n\t 12 n't"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert len(tokenizer.encode("You are Qwen, a virtual human developed by the Qwen Team")) == 12


def test_writing_is_silent(tmp_path):
    code = "import sys, qwen25_omni_neuron.standin as s; s.write_standin(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


TEXT = st.text(" \na{%<", max_size=5)
ITEM = st.one_of(
    st.builds(lambda text: {"type": "text", "text": text}, TEXT),
    st.sampled_from(["image", "audio", "video", "other"]).map(lambda kind: {"type": kind}),
    st.sampled_from(["image", "image_url", "audio", "audio_url", "video"]).map(lambda key: {key: "file"}),
)
TURN = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "assistant"]), "content": TEXT | st.lists(ITEM, max_size=4)}
)
FLAGS = st.dictionaries(
    st.sampled_from(["add_generation_prompt", "add_vision_id", "add_audio_id"]), st.booleans()
)


@pytest.fixture(scope="module")
def real_template():
    return read_json(real_checkpoint("7b") / "chat_template.json")["chat_template"]


@settings(derandomize=True, deadline=None)
@given(messages=st.lists(TURN, min_size=1, max_size=4), flags=FLAGS)
def test_template_renders_as_qwens(real_template, messages, flags):
    ours, theirs = (
        render_jinja_template([messages], chat_template=template, **flags)
        for template in (with_media(CHATML), real_template)
    )
    assert ours == theirs


def test_processor_settings_are_qwens(tiny):
    ours, theirs = (Qwen2_5OmniProcessor.from_pretrained(path) for path in (tiny, real_checkpoint("7b")))
    for part in ("feature_extractor", "image_processor", "video_processor"):
        mine, real = getattr(ours, part).to_dict(), getattr(theirs, part).to_dict()
        assert mine.items() <= real.items() if part != "feature_extractor" else mine == real
    assert ours.tokenizer.get_added_vocab().keys() == theirs.tokenizer.get_added_vocab().keys()


@pytest.mark.parametrize("size", ["7b", "3b"])
def test_like_has_the_real_tensors(size, capsys):
    source = real_checkpoint(size)
    plan = plan_like(source, Progress())
    rows = [line.split("\t")[:2] for line in (source / "tensors.tsv").read_text().splitlines()[1:]]
    tensors = empty_model(plan.config).state_dict()
    assert [[name, ",".join(map(str, tensor.shape))] for name, tensor in tensors.items()] == rows
    assert ("small one" in capsys.readouterr().err) == (size == "3b")
    assert plan.config["thinker_config"]["image_token_index"] == plan.tokenizer.image_token_id


@pytest.mark.parametrize("layers", [1, 2, 3, 4, 5, 8, 100])
def test_a_cut_keeps_each_kind_of_layer(layers):
    config = read_json(real_checkpoint("7b") / "config.json")
    cut_depth(config, layers)
    sizes = parse_config(config, "cut")
    dit, full = sizes.speech.dit, sizes.vision.fullatt_block_indexes
    depths = [sizes.thinker.num_hidden_layers, sizes.speech.talker.num_hidden_layers, dit.num_hidden_layers]
    depths += [sizes.audio.encoder_layers, sizes.vision.depth]
    assert depths == [min(layers, depth) for depth in (28, 24, 22, 32, 32)]
    assert full and dit.look_ahead_layers and dit.look_backward_layers
    assert len(full) < sizes.vision.depth or layers == 1


def test_like_takes_sizes_and_the_real_tokenizer(tmp_path):
    real, source = real_checkpoint("7b"), tmp_path / "source"
    source.mkdir()
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        (source / name).symlink_to(real / name)
    config = tiny_plan("3b").config
    config["thinker_config"]["text_config"].update(vocab_size=151936, hidden_size=16, num_attention_heads=1)
    config["thinker_config"]["text_config"].update(num_key_value_heads=1)
    config["talker_config"]["tts_text_pad_token_id"] = 151859
    (source / "config.json").write_text(json.dumps(config))
    write_standin(tmp_path / "out", like=source, layers=1)
    model, processor = load(tmp_path / "out")
    assert len(model.thinker.model.layers) == 1 and len(processor.tokenizer) == 151665
    assert [model.speaker_map[voice]["bos_token"] for voice in ("Chelsie", "Ethan")] == [151872, 151870]
    assert model.thinker.lm_head.weight.any(dim=1).nonzero().max() == 151642


def test_a_chat_model_keeps_its_greedy_reply(tmp_path):
    try:
        source = snapshot_download(CHAT_MODEL, allow_patterns=["*.json", "*.safetensors", "merges.txt"])
    except OSError as error:
        pytest.skip(f"the hub is out of reach: {error}")
    write_standin(tmp_path, thinker=source)
    model, processor = load(tmp_path)
    question = "What is the capital of France, and what is 123 + 45?"
    prompt = AutoTokenizer.from_pretrained(source).apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    messages = [{"role": "user", "content": [{"type": "text", "text": question}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, return_tensors="pt")
    assert inputs.input_ids.tolist() == prompt.tolist()
    original = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = original.generate(**inputs, max_new_tokens=16, do_sample=False)
    tokens, wave = model.generate(**inputs, thinker_max_new_tokens=16, talker_max_new_tokens=3)
    assert tokens.tolist() == expected.tolist() and wave.isfinite().all()
    picture = processor.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}])
    assert model.config.thinker_config.image_token_index in processor.tokenizer.encode(picture)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (GPT2Config(), "gpt2"),
        (LlamaConfig(mlp_bias=True), "biases"),
        (LlamaConfig(rope_scaling={"rope_type": "linear", "factor": 2.0}), "scaled rotary"),
        (LlamaConfig(), "Cannot load"),
    ],
)
def test_an_unsuitable_chat_model_is_refused(tmp_path, config, cause):
    config.save_pretrained(tmp_path / "source")
    with pytest.raises(InputError, match=cause):
        write_standin(tmp_path / "out", thinker=str(tmp_path / "source"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layout": "9b"}, "Choose from 7b, 3b"),
        ({"layers": 0}, "at least 1"),
        ({"seed": "x"}, "whole number"),
        ({"like": "absent"}, "no checkpoint folder"),
        ({"like": "a", "thinker": "b"}, "only one"),
        ({"thinker": "b", "layers": 1}, "trained Thinker"),
    ],
)
def test_bad_options_write_nothing(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        write_standin(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_other_files_are_never_overwritten(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    for target in (tmp_path, tmp_path / "config.json", tmp_path / "config.json" / "below"):
        with pytest.raises(InputError, match="folder"):
            write_standin(target)
    assert contents(tmp_path) == {"config.json": b"mine"}


def test_an_earlier_standin_is_replaced_and_the_seed_decides_the_weights(tiny, tmp_path):
    write_standin(tmp_path, layout=tiny.name, layers=1, seed=1)
    assert contents(tmp_path)["spk_dict.pt"] != contents(tiny)["spk_dict.pt"]
    (tmp_path / "notes.txt").write_text("mine")
    write_standin(tmp_path, layout=tiny.name)
    assert contents(tmp_path) == {**contents(tiny), "notes.txt": b"mine"}


def test_transformers_finds_the_config_of_a_part_loaded_alone(tiny):
    assert Qwen2_5OmniThinkerConfig.from_pretrained(tiny).text_config.num_hidden_layers == 2
    assert Qwen2_5OmniTalkerConfig.from_pretrained(tiny).num_hidden_layers == 2
