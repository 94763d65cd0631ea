"""Speaks a greeting into a WAV file.

python examples/speech.py MODEL COMPILED OUT.wav
"""

import sys
import wave

from qwen25_omni_neuron import Omni, compile_model

model, compiled, path = sys.argv[1:]
compile_model(model, compiled)  # builds only what the folder lacks

messages = [{"role": "user", "content": "Say hello in five words."}]
with Omni.load(compiled) as omni:
    # 50 speech tokens make a second.
    reply = omni.generate(messages, voice="Chelsie", seed=0, max_new_tokens=32, max_speech_tokens=250)
print(reply.text)

with wave.open(path, "wb") as wav:
    wav.setparams((1, 2, reply.sample_rate, 0, "NONE", ""))
    wav.writeframes((reply.audio * 32767).round().astype("<i2").tobytes())
