"""One server's life: listen, load, watch the engine, drain."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import uvicorn

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.progress import Progress
from qwen25_omni_neuron.serving.app import create_app
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.errors import HttpError
from qwen25_omni_neuron.serving.guard import is_loopback
from qwen25_omni_neuron.serving.service import Service

TICK_SECONDS = 0.1
GOODBYE_SECONDS = 5  # for aborted requests to send their errors


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn would close its socket at once, and `/health` must go on answering."""
        yield


def warn_if_open(config: ServerConfig) -> None:
    if not config.api_key and not is_loopback(config.host):
        Progress().warn(
            f"Listening on {config.host} with no key, so anyone who can reach it can use it. Set --api-key."
        )


def serve(config: ServerConfig) -> None:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    warn_if_open(config)
    with _listen(config) as listener:
        service = Service(config)
        problem = asyncio.run(_run(service, listener))
    if problem:
        print(f"Error: the engine has stopped: {problem}", file=sys.stderr, flush=True)
        os._exit(1)  # a hung thread would block an orderly exit. The workers end with this process.
    if service.loaded:
        service.close()


def _listen(config: ServerConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        return socket.create_server((config.host, config.port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {config.host}:{config.port} ({error.strerror}). Choose another --host or --port.",
            code="cannot_listen",
        ) from error


async def _run(service: Service, listener: socket.socket) -> str | None:
    """Returns what was wrong with the engine, or None after an orderly stop."""
    settings = uvicorn.Config(
        create_app(service), log_config=None, access_log=False, timeout_graceful_shutdown=GOODBYE_SECONDS
    )
    http = _Uvicorn(settings)
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, _stop, service, signals, number)
    serving = asyncio.ensure_future(http.serve([listener]))
    try:
        loading = _load_in_background(service)
        while not loading.done():
            if signals:
                return None
            await asyncio.sleep(TICK_SECONDS)
        loading.result()
        host, port = listener.getsockname()[:2]
        Progress().say(
            f"Serving {service.model_name} at http://{f'[{host}]' if ':' in host else host}:{port}"
        )
        return await _watch(service, signals)
    finally:
        http.should_exit = True
        await serving


def _stop(service: Service, signals: list[int], number: int) -> None:
    service.state = "stopping"
    signals.append(number)


def _load_in_background(service: Service) -> Future[None]:
    """On a daemon thread, so that a signal need not wait for the weights."""
    done: Future[None] = Future()

    def load() -> None:
        try:
            done.set_result(service.load())
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=load, daemon=True).start()
    return done


async def _watch(service: Service, signals: list[int]) -> str | None:
    """After a signal, running replies finish. A second signal, or the deadline, ends them."""
    deadline = None
    while not (problem := service.check_engine()):
        if signals:
            deadline = deadline or time.monotonic() + service.config.drain_seconds
            if not service.gate.inside or len(signals) > 1 or time.monotonic() > deadline:
                service.abort(
                    HttpError(503, "server_stopping", "The server stopped before this reply was done.")
                )
                return None
        await asyncio.sleep(TICK_SECONDS)
    return problem
