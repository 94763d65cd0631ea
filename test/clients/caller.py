"""The person on a call with an agent. It runs in the clients' environment, which lacks our package."""

import asyncio
import io
import json
import os
import subprocess
import sys

import soundfile
import soxr
from PIL import Image

RATE = 24000
FRAME_BYTES = 2 * RATE // 50
SILENCE = bytes(9 * RATE)  # 4.5 s, which ends even a turn that sounds unfinished
KEY = os.environ["QWEN25_OMNI_API_KEY"]
GREETING, INTERRUPTED, LAST = range(3)  # the replies of a call
SECONDS_BEFORE_INTERRUPTING = 0.2
SENTENCE = "Ducks sleep with one eye open."
LONG_RESULT = "6:15" + ", and again half a day later" * 500


class Caller:
    """Hears a greeting, asks a question, speaks over its answer, and hears the next answer."""

    def __init__(self):
        self.microphone = asyncio.Queue()
        self.events, self.errors = [], []  # from the server, and from the client library
        self.transcripts = []  # as the client library gave them
        self.heard = [bytearray()]  # each reply's samples. The last is still playing.

    @property
    def seconds_heard(self):
        return len(self.heard[-1]) / (2 * RATE)

    @property
    def is_interrupting(self):
        """Playback stands still from here until the agent stops it, so no clock decides the outcome."""
        return len(self.heard) - 1 == INTERRUPTED and self.seconds_heard >= SECONDS_BEFORE_INTERRUPTING

    def end_reply(self):
        if self.heard[-1]:
            self.heard.append(bytearray())

    async def call(self):
        await self.until(lambda: len(self.heard) > GREETING + 1)
        self._say("Where do ducks sleep at night?")
        self._send(SILENCE)
        await self.until(lambda: self.is_interrupting)
        self._say("Sorry, I meant to ask about geese.")
        # We outrun real time. If the turn ended now, a late `response.cancel` would stop its reply.
        await self.until(lambda: any(each["type"] == "conversation.item.truncated" for each in self.events))
        self._send(SILENCE)
        await self.until(lambda: len(self.heard) > LAST + 1)
        await self.until(
            lambda: sum(each["type"].endswith("transcription.completed") for each in self.events) > 1
        )

    async def film(self, send_frame):
        """Speaks with a frame after each second, which is as often as these clients send one."""
        sound = self._speech("What am I holding in my hand and what colour is it now as I turn it round?")
        for second, start in enumerate(range(0, len(sound), 2 * RATE)):
            self._send(sound[start : start + 2 * RATE])
            await asyncio.sleep(1.1)
            await send_frame(Image.new("RGB", (112, 84), (40 * second, 0, 0)))
        self._send(SILENCE)
        await self.until(lambda: self.heard[0] and len(self.heard) > 1)

    async def dictate(self):
        for count, text in enumerate((SENTENCE, "Geese do not."), 1):
            self._say(text)
            self._send(SILENCE)
            await self.until(lambda count=count: len(self.transcripts) == count)

    def report(self):
        """Prints what happened, for the test to judge."""
        heard = [{"seconds": len(each) / (2 * RATE), "is_silent": not any(each)} for each in self.heard]
        lists = {name: getattr(self, name) for name in ("events", "errors", "transcripts")}
        print(json.dumps({"heard": heard[:-1], **lists}))

    def _say(self, text):
        self._send(self._speech(text))

    def _speech(self, text):
        # -z leaves out the final pause, which is long enough to end a turn before the caller means to.
        wav = subprocess.run(["espeak-ng", "-z", "--stdout", text], capture_output=True, check=True).stdout
        samples, rate = soundfile.read(io.BytesIO(wav), dtype="int16")
        return soxr.resample(samples, rate, RATE).tobytes()

    def _send(self, sound):
        for start in range(0, len(sound) - FRAME_BYTES + 1, FRAME_BYTES):
            self.microphone.put_nowait(sound[start : start + FRAME_BYTES])

    async def until(self, condition):
        while not condition() and not self.errors:
            await asyncio.sleep(0.02)


def main(**scenarios):
    """Runs the scenario that the command line names, against the server at its port."""
    name, port = sys.argv[1:]
    caller = Caller()
    try:
        asyncio.run(asyncio.wait_for(scenarios[name](caller, f"127.0.0.1:{port}"), 240))
    finally:
        caller.report()
