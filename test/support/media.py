"""Seeded pictures, sounds and videos. Each differs along every axis, so a swap or a shift shows."""

import wave

import av
import numpy as np
from PIL import Image


def picture(width=112, height=84, seed=0):
    """Smooth patches of colour, as a PIL image."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def sound(seconds=1.0, rate=16000, seed=0):
    """A rising tone over faint noise, as mono float32 samples."""
    random = np.random.default_rng(seed)
    time = np.arange(round(seconds * rate)) / rate
    tone = np.sin(2 * np.pi * (random.uniform(150, 400) + 100 * time) * time)
    return (0.4 * tone + 0.02 * random.standard_normal(len(time))).astype(np.float32)


def write_picture(path, width=112, height=84, seed=0):
    picture(width, height, seed).save(path)
    return path


def write_wav(path, seconds=1.0, rate=16000, channels=1, seed=0):
    samples = np.stack([sound(seconds, rate, seed + channel) for channel in range(channels)], axis=1)
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    return path


def write_mp3(path, seconds=1.0, rate=16000, seed=0):
    with av.open(str(path), "w") as container:
        audio = container.add_stream("mp3", rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(sound(seconds, rate, seed)[None], "fltp", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux(audio.encode(frame) + audio.encode())
    return path


def write_video(
    path, seconds=2.0, fps=10, width=96, height=64, sound_seconds=None, rate=16000, seed=0, sound_seed=None
):
    """An MP4, with an AAC sound track if `sound_seconds` is given."""
    with av.open(str(path), "w") as container:
        video = container.add_stream("mpeg4", rate=fps, width=width, height=height, pix_fmt="yuv420p")
        audio = container.add_stream("aac", rate=rate, layout="mono") if sound_seconds else None
        for index in range(round(seconds * fps)):
            container.mux(video.encode(av.VideoFrame.from_image(picture(width, height, (seed, index)))))
        container.mux(video.encode())
        if audio:
            frame = av.AudioFrame.from_ndarray(
                sound(sound_seconds, rate, seed if sound_seed is None else sound_seed)[None], "fltp", "mono"
            )
            frame.sample_rate, frame.pts = rate, 0
            container.mux(audio.encode(frame) + audio.encode())
    return path


def measure(reader, item):
    """What a `MediaReader` makes of one item, with so much room that nothing is shrunk."""
    return reader.measure_all([item], False, room=10**9)[0]
