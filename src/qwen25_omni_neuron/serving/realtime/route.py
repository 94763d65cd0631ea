"""The WebSocket around a session."""

import asyncio

from fastapi import WebSocket

from qwen25_omni_neuron.serving.realtime.events import Outbox
from qwen25_omni_neuron.serving.realtime.session import Session
from qwen25_omni_neuron.serving.service import Service


async def converse(service: Service, socket: WebSocket) -> None:
    """Holds one session, until the client leaves."""
    await socket.accept("realtime" if "realtime" in socket.scope.get("subprotocols", ()) else None)
    session = Session(service, outbox := Outbox())

    async def send() -> None:
        async for message in outbox.messages():
            await socket.send_text(message)

    async def receive() -> None:
        while (message := await socket.receive())["type"] == "websocket.receive":
            await session.handle(message.get("text") or "")
            await outbox.sent()

    tasks = [asyncio.ensure_future(each) for each in (send(), receive())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await session.close()
