"""Asks a running `qwen25-omni serve` for speech, and writes it to a WAV file as it arrives.

python examples/client.py PROMPT OUT.wav [URL]
"""

import base64
import os
import sys
import wave

from openai import OpenAI

prompt, path, *rest = sys.argv[1:]
url = rest[0] if rest else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("QWEN25_OMNI_API_KEY") or "none")

chunks = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": prompt}],
    modalities=["text", "audio"],
    audio={"voice": "Chelsie", "format": "pcm16"},
    stream=True,
)
with wave.open(path, "wb") as wav:
    wav.setparams((1, 2, 24000, 0, "NONE", ""))
    for chunk in chunks:
        audio = chunk.choices[0].delta.audio
        if audio and audio.data:
            wav.writeframes(base64.b64decode(audio.data))
        elif audio and audio.transcript:
            print(audio.transcript, end="", flush=True)
print()
