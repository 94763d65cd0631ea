"""Answers a question.

python examples/text.py MODEL COMPILED QUESTION
"""

import sys

from qwen25_omni_neuron import Omni, compile_model

model, compiled, question = sys.argv[1:]
compile_model(model, compiled)  # builds only what the folder lacks

with Omni.load(compiled) as omni:
    reply = omni.generate([{"role": "user", "content": question}], max_new_tokens=64)
print(reply.text)
