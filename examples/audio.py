"""Describes a sound.

python examples/audio.py MODEL COMPILED SOUND
"""

import sys

from qwen25_omni_neuron import Omni, compile_model

model, compiled, path = sys.argv[1:]
compile_model(model, compiled)  # builds only what the folder lacks

content = [{"type": "audio", "audio": path}, {"type": "text", "text": "What do you hear?"}]
with Omni.load(compiled) as omni:
    reply = omni.generate([{"role": "user", "content": content}], max_new_tokens=64)
print(reply.text)
