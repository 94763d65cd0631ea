"""What a release makes of one compiled folder. Both releases run this same code.

Run as a program by the earlier release, it fills the working folder with all that a user would have kept.
"""

import pickle
import subprocess
import sys
from pathlib import Path

from qwen25_omni_neuron import Omni, compile_model
from support.builds import SMALL, user
from support.media import write_picture, write_video, write_wav

MEDIA = {"image": "picture.png", "audio": "sound.wav", "video": "video.mp4"}
GREEDY = {"max_new_tokens": 8, "use_audio_in_video": True}
SPOKEN = {**GREEDY, "voice": "Ethan", "max_speech_tokens": 30, "speech_temperature": 0, "seed": 0}


def item(folder, kind):
    small = {"max_pixels": 112 * 112} if kind == "video" else {}
    return {"type": kind, kind: str(folder / MEDIA[kind]), **small}


def answer(omni, *content, options=GREEDY):
    reply = omni.generate(user(*content, "What is this?"), **options)
    return {
        "prompt tokens": reply.usage.prompt_tokens,
        "token ids": list(reply.token_ids),
        "text": reply.text,
        "codes": list(reply.codes),
        "samples": None if reply.audio is None else len(reply.audio),
    }


def answers(omni, folder):
    return {
        "text": answer(omni),
        "speech": answer(omni, options=SPOKEN),
        "speech about a video": answer(omni, item(folder, "video"), options=SPOKEN),
        **{kind: answer(omni, item(folder, kind)) for kind in MEDIA},
    }


def record(folder):
    subprocess.run([sys.executable, "-m", "qwen25_omni_neuron", "standin", folder / "standin"], check=True)
    compile_model(folder / "standin", folder / "compiled", **SMALL)
    write_picture(folder / MEDIA["image"])
    write_wav(folder / MEDIA["audio"])
    write_video(folder / MEDIA["video"], sound_seconds=1.5)
    with Omni.load(folder / "compiled", progress=False) as omni:
        for kind in MEDIA:
            omni.encode(item(folder, kind), use_audio_in_video=True).save(folder / f"{kind}.safetensors")
        made = {"source": sys.modules[Omni.__module__].__file__, "answers": answers(omni, folder)}
    (folder / "made.pickle").write_bytes(pickle.dumps(made))


if __name__ == "__main__":
    record(Path.cwd())
