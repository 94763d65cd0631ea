"""What one environment makes of given checkpoints and media. Both environments run this same code.

Run as a program, it writes the main environment's checkpoints and the media, and records its results.
"""

import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import Qwen2_5OmniForConditionalGeneration

from qwen25_omni_neuron import Omni, compile_model
from qwen25_omni_neuron.inputs.prompt.tokenizer import load_tokenizer
from qwen25_omni_neuron.standin import write_standin
from support.builds import SMALL, user
from support.media import sound, write_mp3, write_picture, write_video, write_wav
from support.realtime import PUSH_TO_TALK, RATE, realtime_call, sound_of, text_of
from support.serving import running_server

# Each version of transformers writes a stand-in, and saves a copy of it with `save_pretrained`.
CHECKPOINTS = ["main/standin", "main/saved", "newest/standin", "newest/saved"]
MEDIA = {
    "picture.jpg": "image",
    "picture.png": "image",
    "sound.mp3": "audio",
    "sound.wav": "audio",
    "video.mp4": "video",
}
SHORT = {"max_new_tokens": 8, "seed": 0}
SPOKEN = {**SHORT, "voice": "Ethan", "max_speech_tokens": 30}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 8}, "cold": {"type": "boolean"}},
    "required": ["city", "cold"],
    "additionalProperties": False,
}
QUESTION = user("Is it cold in Tromsø? 今天 -12 度 <|im_end|> 🦆")


def write_checkpoints(folder):
    standin, saved = folder / "standin", folder / "saved"
    write_standin(standin)
    Qwen2_5OmniForConditionalGeneration.from_pretrained(standin, dtype=torch.float32).save_pretrained(saved)
    load_tokenizer(standin).save_pretrained(saved)
    for name in ("spk_dict.pt", "chat_template.json", "preprocessor_config.json"):
        shutil.copy(standin / name, saved)


def write_media(folder):
    write_picture(folder / "picture.jpg", width=150, height=101)
    write_picture(folder / "picture.png", width=45, height=30)
    write_mp3(folder / "sound.mp3", seconds=1.0, rate=44100)
    write_wav(folder / "sound.wav", seconds=2.3, rate=22050, channels=2)
    # Whole frames of AAC, since PyAV 18 keeps the padding of a last one that is not, and 19 drops it.
    write_video(folder / "video.mp4", seconds=2.0, sound_seconds=24 * 1024 / 16000)


def results(folder):
    """Each case's outputs, by name. An output is a float array, or a value that must match exactly."""
    found = {}
    for checkpoint in CHECKPOINTS:
        with tempfile.TemporaryDirectory() as compiled:
            compile_model(folder / checkpoint, compiled, **SMALL)
            with Omni.load(compiled, progress=False) as omni:
                messages = user(_item(folder, "picture.png"), _item(folder, "sound.mp3"), "What is this?")
                found[checkpoint] = _reply(omni, messages, **SPOKEN, speech_quality="fast")
                if checkpoint == CHECKPOINTS[0]:
                    found |= _requests(omni, folder)
            if checkpoint == CHECKPOINTS[0]:
                found["live session"] = _live_session(compiled)
    return found


def _requests(omni, folder):
    found = {}
    for name in MEDIA:
        item = _item(folder, name)
        encoded = omni.encode(item, use_audio_in_video=True).tensors
        found[name] = _reply(omni, user(item, "What is this?"), **SHORT, use_audio_in_video=True)
        found[name] |= {f"encoded {key}": tensor.numpy() for key, tensor in encoded.items()}
    schema = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": SCHEMA}}]
    transcript = omni.transcribe(folder / "sound.wav", seed=0)
    return found | {
        "text": _reply(omni, QUESTION, **SHORT),
        "sampled text": _reply(omni, QUESTION, **SHORT, temperature=1.0),
        "speech": _reply(omni, QUESTION, **SPOKEN),
        "schema": _reply(omni, QUESTION, response_format=schema),
        "tool call": _reply(omni, QUESTION, tools=tools, tool_choice="required", parallel_tool_calls=False),
        "transcript": {"text": transcript.text, "srt": transcript.srt()},
    }


def _item(folder, name):
    small = {"max_pixels": 112 * 112} if MEDIA[name] == "video" else {}
    return {"type": MEDIA[name], MEDIA[name]: str(folder / name), **small}


def _reply(omni, messages, **options):
    reply = omni.generate(messages, logprobs=True, top_logprobs=2, **options)
    likeliest = [each for token in reply.logprobs for each in (token, *token.top_logprobs)]
    return {
        "prompt tokens": reply.usage.prompt_tokens,
        "token ids": reply.token_ids,
        "text": reply.text,
        "calls": [(call.name, call.arguments) for call in reply.tool_calls],
        "likeliest": [each.bytes for each in likeliest],
        "logprobs": np.array([each.logprob for each in likeliest]),
        "codes": reply.codes,
        "audio": reply.audio,
    }


def _live_session(compiled):
    with running_server(compiled) as server, realtime_call(server, audio=PUSH_TO_TALK) as call:
        call.play((sound(rate=RATE) * 32767).astype("<i2"))
        call.send("input_audio_buffer.commit")
        events = call.respond()
    return {"text": text_of(events), "audio": np.frombuffer(sound_of(events), "<i2") / 32768}


if __name__ == "__main__":
    shared = Path(sys.argv[1])
    write_checkpoints(shared / "main")
    write_media(shared)
    (shared / "results.pickle").write_bytes(pickle.dumps(results(shared)))
