"""A Thinker with trained weights: outliers, real text, and 9/3 heads that no TP degree divides."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from qwen25_omni_neuron import Omni
from support.hub import CHAT_MODEL

QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
TOKENS = 24
SETTINGS = {"tensor_parallel_size": 4, "buckets": None, "max_model_len": 256}


@pytest.fixture(scope="module")
def source(trained_standin):
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    reply = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=TOKENS, do_sample=False
    )
    return tokenizer, reply[0, prompt.shape[1] :].tolist()


def test_greedy_reply_equals_the_source_models_at_tp4(trained_standin, build, source):
    tokenizer, expected = source
    with Omni.load(build(trained_standin, **SETTINGS), progress=False) as omni:
        reply = omni.generate(QUESTION, max_new_tokens=TOKENS)
    assert reply.token_ids == expected
    assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert "blue" in reply.text
