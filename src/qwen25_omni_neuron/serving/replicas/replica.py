"""One engine with the single server's app around it, called through a Ray handle."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import ray
import torch
from prometheus_client import generate_latest
from starlette.types import Message, Receive, Scope

from qwen25_omni_neuron.background import in_background
from qwen25_omni_neuron.errors import EngineError
from qwen25_omni_neuron.progress import log
from qwen25_omni_neuron.serving.app import create_app
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.http.logs import start_logging
from qwen25_omni_neuron.serving.replicas.cores import own_chips
from qwen25_omni_neuron.serving.replicas.inbox import Inbox, InboxAddress, reachable
from qwen25_omni_neuron.serving.replicas.resources import NEURON_CORES, Needs, share_of_threads
from qwen25_omni_neuron.serving.replicas.shared_state import RemoteTurns
from qwen25_omni_neuron.serving.service import Service


class Replica:
    """The Ray Serve deployment that holds one loaded model."""

    def __init__(
        self, config: ServerConfig, shared: Any, needs: Needs, replicas: int, threads: int | None
    ) -> None:
        start_logging(config)
        if NEURON_CORES in needs:
            own_chips(os.environ, needs[NEURON_CORES])
        torch.set_num_threads(threads or share_of_threads(_node_resources(), needs, replicas))
        self._name, self._shared = f"{socket.gethostname()}:{os.getpid()}", shared
        self._service = Service(config, RemoteTurns(shared))
        in_background(self._service.load).result()  # Ray's event loop is running on this thread
        self._app = create_app(self._service)
        log.info("The replica %s is ready", self._name)

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        """Runs one HTTP request. Cancelling the call stops its work, as a client's leaving does."""
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        with self._running(scope, incoming.get) as outgoing:
            while message := await outgoing.get():
                yield message

    async def converse(self, scope: Scope) -> AsyncIterator[InboxAddress | Message]:
        """Runs one WebSocket. Yields where to send the client's messages, and then the server's.

        The call lasts as long as the session, so Ray counts the session as load when it picks a replica.
        """
        inbox = Inbox()
        with reachable(inbox) as address, self._running(scope, inbox.get) as outgoing:
            yield address
            while message := await outgoing.get():
                yield message

    @contextmanager
    def _running(self, scope: Scope, receive: Receive) -> Iterator[asyncio.Queue[Message | None]]:
        """Runs the app until the block ends. The queue gets what it sends, and then None."""
        outgoing: asyncio.Queue[Message | None] = asyncio.Queue()
        work = asyncio.ensure_future(self._app(scope, receive, outgoing.put))
        work.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            yield outgoing
        finally:
            work.cancel()

    async def stop(self) -> None:
        """Refuses new work, and ends each session once it is idle. Ray would wait for them all."""
        self._service.state = "stopping"

    async def check_health(self) -> None:
        """Ray calls it every few seconds, and replaces a replica where it raises."""
        if problem := self._service.check_engine():
            raise EngineError(f"The engine has stopped: {problem}")
        if problem := self._service.media_workers.problem:
            raise EngineError(problem)
        self._shared.report.remote(self._name, generate_latest(self._service.metrics.registry).decode())


def _node_resources() -> dict[str, float]:
    here = ray.get_runtime_context().get_node_id()
    return next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
