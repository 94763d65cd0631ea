"""Runs the main job through the installed command, in the current folder, and checks what comes out.

It needs only the base install, so a package that the product uses but does not declare fails here.
"""

import base64
import json
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
from websockets.sync.client import connect

from support.media import write_mp3, write_picture, write_video

PROGRAM = Path(sys.executable).with_name("qwen25-omni")
SPEECH_RATE, CODES_PER_SECOND, AUDIO_TOKENS_PER_SECOND = 24000, 50, 25


def qwen25_omni(*arguments):
    return subprocess.check_output([PROGRAM, *arguments], text=True)


def main():
    write_picture("picture.jpg", width=112, height=84)
    write_mp3("sound.mp3", seconds=1.0, rate=44100)
    write_video("video.mp4", seconds=2.0, sound_seconds=2.0)

    qwen25_omni("standin", "standin")
    qwen25_omni("compile", "standin", "compiled", "--backend", "cpu", "--tp", "4")
    printed = qwen25_omni(
        *("run", "compiled", "--json", "--prompt", "What do you see and hear?"),
        *("--image", "picture.jpg", "--audio", "sound.mp3", "--video", "video.mp4", "--use-audio-in-video"),
        *("--max-new-tokens", "8", "--max-speech-tokens", "50", "--seed", "0", "--speak", "reply.wav"),
    )
    print(printed, end="")

    reply = json.loads(printed)
    tokens = reply["usage"]["prompt_tokens_details"]
    assert tokens["image_tokens"] == (112 // 28) * (84 // 28)
    assert tokens["video_tokens"] > 0
    # The MP3 and the video's sound. AAC fills its last frame, which can add a token.
    assert tokens["audio_tokens"] - 3 * AUDIO_TOKENS_PER_SECOND in (0, 1)
    assert reply["text"] and reply["codes"]

    with wave.open("reply.wav") as wav:
        assert (wav.getnchannels(), wav.getsampwidth(), wav.getframerate()) == (1, 2, SPEECH_RATE)
        samples = np.frombuffer(wav.readframes(wav.getnframes()), "<i2")
    assert len(samples) == len(reply["codes"]) * SPEECH_RATE // CODES_PER_SECOND
    assert samples.std() > 100, "the speech is silent"

    command = [
        PROGRAM,
        "serve",
        "compiled",
        "--port",
        "0",
        "--max-new-tokens",
        "4",
        "--max-speech-tokens",
        "8",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if " Serving " in line).split()[-1]
            converse(url.replace("http", "ws"), samples)
        finally:
            server.terminate()


def converse(url, samples):
    """At a threshold of 0 the detector takes any sound for speech, but it must still load and run."""
    detection = {"audio": {"input": {"turn_detection": {"type": "server_vad", "threshold": 0}}}}
    with connect(f"{url}/v1/realtime", proxy=None) as call:
        call.send(json.dumps({"type": "session.update", "session": detection}))
        call.send(
            json.dumps({"type": "input_audio_buffer.append", "audio": base64.b64encode(samples).decode()})
        )
        call.send(json.dumps({"type": "input_audio_buffer.commit"}))
        call.send(json.dumps({"type": "response.create"}))
        kinds = set()
        while kinds.isdisjoint({"response.done", "error"}):
            kinds.add((event := json.loads(call.recv(timeout=300)))["type"])
    assert {"input_audio_buffer.speech_started", "response.output_audio.delta"} <= kinds, event


if __name__ == "__main__":
    main()
