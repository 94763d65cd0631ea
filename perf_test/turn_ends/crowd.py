"""Sessions that speak against the real clock, to see whether they delay the ends of each other's turns."""

import asyncio
import base64
import json
import random
import time

from speech import FORMAT, Utterance
from websockets.asyncio.client import connect

PIECE_MS, TURNS = 100, 6
TURN_MS = 10_000  # from one sentence's start to the next, as in a brisk conversation


async def time_turn_ends(url: str, kind: str, sessions: int, sentences: list[Utterance]) -> list[float]:
    """Returns each turn's time from the end of its speech to `speech_stopped`, in ms. No reply is made."""
    calls = (_call(url, kind, random.Random(seed), sentences) for seed in range(sessions))
    return [wait for waits in await asyncio.gather(*calls) for wait in waits]


async def _call(url: str, kind: str, chance: random.Random, sentences: list[Utterance]) -> list[float]:
    chosen = chance.sample(sentences, TURNS)
    lead_ms = chance.randrange(TURN_MS)
    sound = FORMAT.silence(lead_ms) + b"".join(each.sound[: TURN_MS * FORMAT.bytes_a_ms] for each in chosen)
    waits: dict[int, float] = {}

    async def listen() -> None:
        async for message in socket:
            if (event := json.loads(message))["type"] == "input_audio_buffer.speech_stopped":
                turn = (event["audio_end_ms"] - lead_ms) // TURN_MS
                ended_ms = lead_ms + turn * TURN_MS + chosen[turn].speech_ms
                waits[turn] = 1000 * (time.perf_counter() - began) - ended_ms

    async with connect(url, proxy=None) as socket:
        audio = {"input": {"turn_detection": {"type": kind, "create_response": False}}}
        await socket.send(json.dumps({"type": "session.update", "session": {"audio": audio}}))
        began, listening = time.perf_counter(), asyncio.create_task(listen())
        for count, start in enumerate(range(0, len(sound), piece := PIECE_MS * FORMAT.bytes_a_ms), 1):
            await asyncio.sleep(began + count * PIECE_MS / 1000 - time.perf_counter())
            data = base64.b64encode(sound[start : start + piece]).decode()
            await socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": data}))
        listening.cancel()
    if len(waits) < TURNS:
        raise RuntimeError("The server fell so far behind that a turn did not end.")
    return list(waits.values())
