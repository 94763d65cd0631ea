"""Describes a video that has a sound track.

python examples/video.py MODEL COMPILED VIDEO
"""

import sys

from qwen25_omni_neuron import Omni, compile_model

model, compiled, path = sys.argv[1:]
compile_model(model, compiled)  # builds only what the folder lacks

content = [{"type": "video", "video": path}, {"type": "text", "text": "What happens in this video?"}]
with Omni.load(compiled) as omni:
    reply = omni.generate([{"role": "user", "content": content}], max_new_tokens=64)
print(reply.text)
