"""Accuracy against transformers, which runs on the host in float32."""

import numpy as np
import pytest
import torch
from modeling_qwen25_omni import load
from transformers import Qwen2_5OmniConfig, Qwen2_5OmniProcessor, Qwen2_5OmniThinkerForConditionalGeneration

from qwen25_omni_neuron.diagnostics.verify import verify_model
from qwen25_omni_neuron.progress import Progress

COMPONENTS = ("vision", "audio", "thinker", "talker", "dit", "vocoder")
QUESTION = [{"role": "user", "content": [{"type": "text", "text": "Why is the sky blue?"}]}]
# Of the largest logit. Two logits that are each within NxDI's 1% can swap across 2%.
MARGINS = {"float32": 1e-4, "bfloat16": 0.02}
SAMPLES_IN_A_CODE = 480


@pytest.fixture(scope="module")
def model(compiled):
    with load(compiled) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def report(model):
    """What `qwen25-omni verify` finds, on the graphs that already hold the chip."""
    return verify_model(model.engine.model, Progress()).as_json()


@pytest.fixture(scope="module")
def shortfall(checkpoint):
    """Feeds a reply to transformers, and gives how far its worst token is below the best at that step."""
    processor = Qwen2_5OmniProcessor.from_pretrained(checkpoint)
    # Left to itself, the Thinker's class may take default sizes and not the checkpoint's.
    config = Qwen2_5OmniConfig.from_pretrained(checkpoint).thinker_config
    thinker = Qwen2_5OmniThinkerForConditionalGeneration.from_pretrained(
        checkpoint, config=config, dtype=torch.float32
    )
    text = processor.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    prompt = processor(text=text, return_tensors="pt").input_ids

    @torch.no_grad()
    def measure(token_ids):
        reply = torch.tensor(token_ids)
        ids = torch.cat([prompt, reply[None, :-1]], dim=1)
        logits = thinker(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, -len(reply) :]
        chosen = logits.gather(1, reply[:, None])[:, 0]
        return float(((logits.amax(1) - chosen) / logits.abs().amax(1)).max())

    return measure


@pytest.mark.parametrize("component", COMPONENTS)
def test_each_component_matches_transformers(report, component):
    result = report["components"][component]
    assert result["status"] == "passed", result["crash"] or [c for c in result["checks"] if not c["passed"]]


@pytest.mark.parametrize("component", ["thinker", "talker"])
def test_logits_are_within_nxdis_tolerances(report, component):
    """With no allowance for bfloat16, unlike the test above."""
    checks = [check for check in report["components"][component]["checks"] if check["nxdi_limit"]]
    assert {check["measure"] for check in checks} == {"top 5", "top 50", "top 1000", "all"}
    assert [check for check in checks if not float(check["error"]) <= check["nxdi_limit"]] == []


def test_a_greedy_reply_is_that_of_transformers_and_a_wrong_one_is_not(model, shortfall, report):
    margin = MARGINS[report["settings"]["dtype"]]
    tokens = model.generate(QUESTION, max_new_tokens=16).token_ids
    assert shortfall(tokens) <= margin
    assert shortfall([token ^ 1 for token in tokens]) > margin


@pytest.mark.usefixtures("report")  # which overwrites the KV caches, so it comes before any request
def test_a_reply_is_spoken(model):
    limits = {"max_new_tokens": 8, "max_speech_tokens": 24, "speech_quality": "fast"}
    reply = model.generate(QUESTION, voice="Chelsie", seed=0, **limits)
    assert len(reply.audio) == SAMPLES_IN_A_CODE * len(reply.codes) > 0
    assert 1e-3 < np.abs(reply.audio).max() <= 1
