"""The warm process behind `Decoders`: `python -m ...decoder_worker DESCRIPTOR`."""

import gc
import io
import os
import pickle
import resource
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module

import numpy as np
import psutil
from PIL import Image

from qwen25_omni_neuron.backends.channel import Channel, encode
from qwen25_omni_neuron.errors import OmniError
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder


def main() -> None:
    channel = Channel(int(sys.argv[1]))
    recipe, seconds, memory = channel.receive()
    builder = recipe.builder()
    _warm_up(builder)
    jobs = socket.socket(fileno=os.dup(channel.connection.fileno()))
    channel.close()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the children
    while descriptors := socket.recv_fds(jobs, 1, 1)[1]:
        if os.fork() == 0:
            try:
                jobs.close()
                _work(socket.socket(fileno=descriptors[0]), builder, seconds, memory)
            finally:
                os._exit(0)
        os.close(descriptors[0])
    os.killpg(0, signal.SIGKILL)  # the server is gone


def _warm_up(builder: PromptBuilder) -> None:
    """Does once the imports and first uses that every fork would otherwise repeat."""
    import_module(
        "qwen25_omni_neuron.serving.transcription.recording"
    )  # with the service, the homes of all jobs
    picture = io.BytesIO()
    Image.new("RGB", (56, 56)).save(picture, "PNG")
    items = [
        {"type": "image", "image": picture.getvalue()},
        {"type": "audio", "audio": np.zeros(1600, np.float32)},
    ]
    with suppress(OmniError):  # the context may be too small even for this
        builder.build([{"role": "user", "content": items}])
    gc.freeze()  # or the collector copies every page of a fork


def _work(server: socket.socket, builder: PromptBuilder, seconds: float, memory: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or a library's own child would lose its exit status
    # The kernel enforces both limits, so they hold inside a C library too.
    signal.setitimer(signal.ITIMER_REAL, seconds)
    limit = psutil.Process().memory_info().data + memory
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    server.sendall(os.getpid().to_bytes(4))
    try:
        result = pickle.loads(server.makefile("rb").read())(builder)
    except OmniError as error:
        result = error
    server.sendall(encode(result))


if __name__ == "__main__":
    main()
