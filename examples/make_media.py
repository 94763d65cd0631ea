"""Writes picture.png, sound.wav and video.mp4 into a folder, so that there is something to ask about.

python examples/make_media.py FOLDER
"""

import sys
import wave
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw

RATE = 16000


def sun(height: int) -> Image.Image:
    picture = Image.new("RGB", (224, 168), "skyblue")
    draw = ImageDraw.Draw(picture)
    draw.circle((112, 140 - height), 24, fill="gold")
    draw.rectangle((0, 120, 224, 168), fill="seagreen")
    return picture


folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
sun(90).save(folder / "picture.png")

seconds = np.arange(2 * RATE) / RATE
rising_tone = (12000 * np.sin(2 * np.pi * (220 + 110 * seconds) * seconds)).astype("<i2")
with wave.open(str(folder / "sound.wav"), "wb") as wav:
    wav.setparams((1, 2, RATE, 0, "NONE", ""))
    wav.writeframes(rising_tone.tobytes())

with av.open(folder / "video.mp4", "w") as video:
    frames = video.add_stream("h264", rate=10, width=224, height=168, pix_fmt="yuv420p")
    track = video.add_stream("aac", rate=RATE, layout="mono")
    for height in range(0, 100, 5):
        video.mux(frames.encode(av.VideoFrame.from_image(sun(height))))
    samples = av.AudioFrame.from_ndarray(rising_tone[None], "s16", "mono")
    samples.sample_rate, samples.pts = RATE, 0
    video.mux(frames.encode() + track.encode(samples) + track.encode())
