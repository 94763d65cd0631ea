import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer, Qwen2Config, Qwen2ForCausalLM

from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.vllm_plugin.view import View
from support.saved_forms import editing, save_as_version_5
from support.shared import real_checkpoint

HELLO = [{"role": "user", "content": "Hello"}]


def write_view(checkpoint, folder):
    View.of(open_checkpoint(checkpoint)).write(folder)
    return folder


def copy_without_weights(checkpoint, folder):
    return shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors*"))


def thinker_weights(checkpoint):
    stored = {k: v for file in checkpoint.glob("*.safetensors") for k, v in load_file(file).items()}
    wanted = ("thinker.model.", "thinker.lm_head.")
    return {name.removeprefix("thinker."): value for name, value in stored.items() if name.startswith(wanted)}


@pytest.mark.parametrize("layout", ["7b", "3b"])
def test_the_view_is_a_qwen2_text_model(standin_of, layout, tmp_path):
    source = standin_of(layout)
    view = write_view(source, tmp_path)
    config, tokenizer = AutoConfig.from_pretrained(view), AutoTokenizer.from_pretrained(view)
    assert type(config) is Qwen2Config
    assert config.architectures == ["OmniThinkerForCausalLM"]
    assert (config.rope_scaling, config.tie_word_embeddings) == (None, False)
    assert (config.eos_token_id, config.pad_token_id) == (tokenizer.eos_token_id, tokenizer.pad_token_id)
    with torch.device("meta"):
        shapes = {name: value.shape for name, value in Qwen2ForCausalLM(config).state_dict().items()}
    assert shapes == {name: value.shape for name, value in thinker_weights(source).items()}
    prompt = tokenizer.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    assert prompt.endswith("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
    links = {file.name: file.readlink() for file in view.glob("*.safetensors")}
    assert links == {file.name: file for file in source.glob("*.safetensors")}


def test_the_real_config_and_tokenizer(tmp_path):
    source = copy_without_weights(real_checkpoint("7b"), tmp_path / "source")
    source.chmod(0o755)
    # A sparse file, with only the tensor that the view checks.
    size = 152064 * 3584 * 2
    tensor = {"dtype": "BF16", "shape": [152064, 3584], "data_offsets": [0, size]}
    header = json.dumps({"thinker.lm_head.weight": tensor}).encode()
    with (source / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    view = write_view(source, tmp_path / "view")
    config = Qwen2Config.from_pretrained(view)
    assert (config.num_attention_heads, config.num_key_value_heads, config.rope_theta) == (28, 4, 1e6)
    assert (config.pad_token_id, config.eos_token_id) == (151643, 151645)
    ids = AutoTokenizer.from_pretrained(view).apply_chat_template(HELLO, add_generation_prompt=True)
    assert ids[-9:] == [151644, 872, 198, 9707, 151645, 198, 151644, 77091, 198]


def test_a_thinker_saved_alone_replaces_an_earlier_view(standin, tmp_path):
    alone = copy_without_weights(standin, tmp_path / "alone")
    thinker = json.loads((standin / "config.json").read_text())["thinker_config"]
    (alone / "config.json").write_text(json.dumps(thinker | {"model_type": "qwen2_5_omni_thinker"}))
    weights = thinker_weights(standin)
    save_file(weights, alone / "only.safetensors")
    index = {"weight_map": dict.fromkeys(weights, "only.safetensors")}
    (alone / "model.safetensors.index.json").write_text(json.dumps(index))
    view = write_view(standin, tmp_path / "view")
    config = (view / "config.json").read_text()
    write_view(alone, view)
    assert (view / "config.json").read_text() == config
    assert [file.readlink() for file in view.glob("*.safetensors")] == [alone / "only.safetensors"]


def test_a_checkpoint_is_never_written_over(standin, tmp_path):
    source = shutil.copytree(standin, tmp_path / "source")
    with pytest.raises(InputError, match="not a view"):
        write_view(source, source)
    assert (source / "config.json").read_text() == (standin / "config.json").read_text()


def test_missing_weights_are_refused(standin, tmp_path):
    with pytest.raises(InputError, match="has no weights"):
        write_view(copy_without_weights(standin, tmp_path / "source"), tmp_path / "view")


@pytest.mark.parametrize("tokenizer_class", ["Qwen2Tokenizer", "TokenizersBackend"])
def test_a_save_of_transformers_5_gives_the_same_view(standin, tmp_path, tokenizer_class):
    saved = save_as_version_5(shutil.copytree(standin, tmp_path / "saved"))
    with editing(saved / "tokenizer_config.json") as settings:
        settings["tokenizer_class"] = tokenizer_class
    view, expected = write_view(saved, tmp_path / "view"), write_view(standin, tmp_path / "expected")
    assert (view / "config.json").read_text() == (expected / "config.json").read_text()
    ours, theirs = (
        AutoTokenizer.from_pretrained(each).apply_chat_template(HELLO) for each in (view, expected)
    )
    assert ours == theirs
