"""A camera on a Realtime call."""

import io

import av
import numpy as np

from support.media import picture, sound
from support.realtime import RATE, b64, of_type

SIZE = (336, 252)


def scene(seed):
    return picture(*SIZE, seed)


def steady_sound(seconds):
    """It is loudest at its start, so that nothing later changes the floor of its features."""
    samples = sound(seconds, RATE) * np.linspace(1, 0.5, round(seconds * RATE))
    samples[:2400] *= 2
    return (samples * 32767).astype("<i2")


def image_part(image, **fields):
    image.save(file := io.BytesIO(), "png")
    return {"type": "input_image", "image_url": f"data:image/png;base64,{b64(file.getvalue())}", **fields}


def show(call, image, name, **fields):
    item = {"id": name, "type": "message", "role": "user", "content": [image_part(image, **fields)]}
    call.send("conversation.item.create", item=item)


def film(call, samples, images, prefix="f", fps=2):
    """Plays a sound, with an image before each of its even parts. Each has the id of its number."""
    for index, part in enumerate(np.split(samples, range(RATE // fps, len(samples), RATE // fps))):
        if index < len(images):
            show(call, images[index], f"{prefix}{index}")
        call.play(part, piece=10**6)
        call.sync()


def held_ids(call):
    """The items that the server has, as its events tell."""
    call.sync()
    deleted = {event["item_id"] for event in of_type(call.log, "conversation.item.deleted")}
    added = (event["item"]["id"] for event in of_type(call.log, "conversation.item.added"))
    return [each for each in added if each not in deleted]


def as_file(images, samples, fps=2):
    """The same clip as the bytes of a video file that loses nothing."""
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        video, audio = (
            container.add_stream("ffv1", fps),
            container.add_stream("pcm_s16le", RATE, layout="mono"),
        )
        video.width, video.height, video.pix_fmt = *images[0].size, "bgr0"
        for image in [*images, None]:
            container.mux(video.encode(image and av.VideoFrame.from_image(image)))
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        container.mux([*audio.encode(frame), *audio.encode()])
    return file.getvalue()
