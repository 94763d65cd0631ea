"""How often bfloat16 picks the token that float32 picks, for us at TP=4 and for the source model itself.

Both are fed the source model's float32 replies, so that one early difference does not decide the rest.

    python perf_test/bfloat16_agreement.py
"""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from qwen25_omni_neuron import compile_model
from qwen25_omni_neuron.components.decoder.runner import Run
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.progress import Progress
from qwen25_omni_neuron.standin import write_standin

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Why is the sky blue?",
    "Write a short poem about the sea.",
    "How do I reverse a list in Python?",
    "Give me three tips for a job interview.",
]

torch.set_grad_enabled(False)
tokenizer = AutoTokenizer.from_pretrained(SOURCE)
wide, narrow = (
    AutoModelForCausalLM.from_pretrained(SOURCE, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)
)
ours = theirs = total = 0
with tempfile.TemporaryDirectory() as scratch:
    write_standin(Path(scratch, "standin"), thinker=SOURCE)
    compiled = compile_model(
        Path(scratch, "standin"),
        Path(scratch, "compiled"),
        backend="cpu",
        tensor_parallel_size=4,
        dtype="bfloat16",
    )
    model = Model(compiled, Progress())
    thinker = model.runner("thinker")
    for question in QUESTIONS:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        ids = wide.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=64, do_sample=False
        )[0]
        start, cache = 0, None
        for end in range(prompt.shape[1], len(ids)):
            positions = torch.arange(start, end).expand(3, -1)
            (output,) = thinker.run(
                [Run(range(1, 1 + thinker.cache.blocks), start, (thinker.embed(ids[start:end]),), positions)]
            )
            own = narrow(ids[None, start:end], past_key_values=cache)
            ours += int(output.logits.argmax() == ids[end])
            theirs += int(own.logits[0, -1].argmax() == ids[end])
            start, cache, total = end, own.past_key_values, total + 1
    model.close()
print(f"Of {total} tokens, ours agrees on {ours} and the source model's own bfloat16 on {theirs}.")
