"""Detects the death of Ray's proxy or of `Front`, because Ray does not cancel a dead caller's calls.

The replicas then free its replies and sessions within a few seconds, or within 30 s if its host is lost.
"""

import asyncio
from contextlib import suppress
from typing import Any

from ray.exceptions import RayActorError
from starlette.status import WS_1006_ABNORMAL_CLOSURE
from starlette.types import ASGIApp, Message, Receive, Scope, Send

PING_SECONDS = 2
ANSWER_SECONDS = 20  # a host that is lost refuses no connection, and only stays silent


async def until_gone(actor: Any) -> None:
    """Returns once an actor has died, or has stopped answering."""
    with suppress(RayActorError, TimeoutError):
        while True:
            await asyncio.sleep(PING_SECONDS)
            async with asyncio.timeout(ANSWER_SECONDS):
                await actor.__ray_ready__.remote()


class ProxyWatch:
    """ASGI middleware that turns the death of Ray's proxy into the disconnect of each of its clients."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watched() -> Message:
            try:
                return await receive()
            except RayActorError:
                return {"type": f"{scope['type']}.disconnect", "code": WS_1006_ABNORMAL_CLOSURE}

        await self._app(scope, watched, send)
