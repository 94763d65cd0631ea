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
from ray import serve
from starlette.types import Message, Receive, Scope

from qwen25_omni_neuron.background import in_background
from qwen25_omni_neuron.errors import EngineError
from qwen25_omni_neuron.progress import log
from qwen25_omni_neuron.serving.app import create_app
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.http.logs import start_logging
from qwen25_omni_neuron.serving.replicas.cores import own_chips
from qwen25_omni_neuron.serving.replicas.inbox import Inbox, InboxAddress, reachable
from qwen25_omni_neuron.serving.replicas.liveness import until_gone
from qwen25_omni_neuron.serving.replicas.ports import confine_grpc_port
from qwen25_omni_neuron.serving.replicas.resources import NEURON_CORES, Needs, share_of_threads
from qwen25_omni_neuron.serving.replicas.shared_state import RemoteTurns
from qwen25_omni_neuron.serving.service import Service


class Replica:
    """The Ray Serve deployment that holds one loaded model."""

    def __init__(
        self, config: ServerConfig, shared: Any, needs: Needs, replicas: int, threads: int | None
    ) -> None:
        start_logging(config)
        confine_grpc_port()
        if NEURON_CORES in needs:
            own_chips(os.environ, needs[NEURON_CORES])
        torch.set_num_threads(threads or share_of_threads(_node_resources(), needs, replicas))
        self._name, self._shared = f"{socket.gethostname()}:{os.getpid()}", shared
        self._id = serve.get_replica_context().replica_id.unique_id  # by which Ray's router knows it
        self._service = Service(config, RemoteTurns(shared))
        in_background(self._service.load).result()  # Ray's event loop is running on this thread
        self._app = create_app(self._service)
        log.info("The replica %s is ready", self._name)

    async def answer(
        self, front: Any, scope: Scope, body: bytes, conversation: str | None
    ) -> AsyncIterator[Message]:
        """Runs one HTTP request. Cancelling the call stops its work, as a client's leaving does."""
        if conversation:
            self._shared.note_holder.remote(conversation, self._id)  # the reply need not wait for it
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        with self._running(front, scope, incoming.get) as messages:
            async for message in messages:
                yield message

    async def converse(self, front: Any, scope: Scope) -> AsyncIterator[InboxAddress | Message]:
        """Runs one WebSocket. Yields where to send the client's messages, and then the server's.

        The call lasts as long as the session, so Ray counts the session as load when it picks a replica.
        """
        inbox = Inbox()
        with reachable(inbox) as address, self._running(front, scope, inbox.get) as messages:
            yield address
            async for message in messages:
                yield message

    @contextmanager
    def _running(self, front: Any, scope: Scope, receive: Receive) -> Iterator[AsyncIterator[Message]]:
        """Runs the app until the block ends or the calling actor, `front`, is gone. Gives what it sends."""
        outgoing: asyncio.Queue[Message | None] = asyncio.Queue()
        work = asyncio.ensure_future(self._app(scope, receive, outgoing.put))
        work.add_done_callback(lambda _: outgoing.put_nowait(None))
        watching = asyncio.ensure_future(until_gone(front))
        watching.add_done_callback(lambda _: work.cancel())

        async def messages() -> AsyncIterator[Message]:
            while message := await outgoing.get():
                yield message
            if watching.done():  # so that a front which was only silent tells its client
                raise EngineError("The front stopped answering, so the replica gave up this request.")

        try:
            yield messages()
        finally:
            watching.cancel()
            work.cancel()

    async def stop(self) -> None:
        """Refuses new work, and starts the drain of its sessions, which Ray would cut in mid-turn."""
        self._service.lifecycle.state = "stopping"

    async def check_health(self) -> None:
        """Raises if the engine or media workers have failed, so Ray replaces the replica. Reports metrics."""
        if problem := self._service.check_engine():
            raise EngineError(f"The engine has stopped: {problem}")
        if problem := self._service.media.workers.problem:
            raise EngineError(problem)
        self._shared.report.remote(self._name, generate_latest(self._service.metrics.registry).decode())


def _node_resources() -> dict[str, float]:
    here = ray.get_runtime_context().get_node_id()
    return next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
