"""One server's life: listen, load, watch the engine, drain."""

import asyncio
import math
import os
import signal
import socket
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import uvicorn

from qwen25_omni_neuron import __version__
from qwen25_omni_neuron.background import in_background
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.progress import log
from qwen25_omni_neuron.serving.app import create_app
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.exposure import is_loopback
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.http.logs import start_logging
from qwen25_omni_neuron.serving.http.websockets import MAX_MESSAGE_BYTES
from qwen25_omni_neuron.serving.service import Service

TICK_SECONDS = 0.1
GOODBYE_SECONDS = 5  # for aborted requests to send their errors
LAST_EVENT_SECONDS = 2  # for aborted sessions to send theirs
CLOSE_SECONDS = 20


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Disables uvicorn's signal handlers. They close the socket, and `/health` must answer in a drain."""
        yield


def log_start(config: ServerConfig) -> None:
    """Begins the log, with a warning if other machines can use the server without a key."""
    start_logging(config)
    log.info("Starting qwen25-omni %s with %s", __version__, config.compiled)
    if not config.api_key and not is_loopback(config.host):
        log.warning("Listening on %s with no key, so anyone who can reach it can use it.", config.host)
    for url in (host for host in config.allowed_hosts or () if "://" in host):
        log.warning("--allow-host %s allows nothing. Give HOST or HOST:PORT, with no scheme.", url)


def url_of(host: str, port: int) -> str:
    """The address to show the user."""
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve(config: ServerConfig) -> None:
    """Runs one server until a signal comes or its engine fails."""
    log_start(config)
    with listen(config) as listener:
        service = Service(config)
        problem = asyncio.run(_run(service, listener))
    if service.loaded and not problem:
        problem = _close(service)
    if problem:
        log.error("The engine has stopped: %s", problem)
    else:
        log.info("Stopped")
        if service.loaded:
            return
    if service.loaded:
        service.media.workers.close()
    # A thread that hangs, or still loads, would spoil an orderly exit. The ranks end with this process.
    os._exit(1 if problem else 0)


def _close(service: Service) -> str | None:
    """Closes the service. Returns the problem if that times out, as it does when a step hangs."""
    try:
        in_background(service.close).result(CLOSE_SECONDS)
    except TimeoutError:
        return f"it did not close within {CLOSE_SECONDS:g} s."
    return None


def listen(config: ServerConfig) -> socket.socket:
    """Opens the server's socket."""
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {config.host}:{config.port} ({error.strerror}). "
            "Choose another --host or --port.",
            code="cannot_listen",
        ) from error
    # Or a small event could wait 40 ms for the last one's ACK. asyncio sets it only on sockets of its own.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def uvicorn_config(service: Service) -> uvicorn.Config:
    """The app, and how uvicorn is to run it."""
    stall_seconds = service.config.stall_seconds
    return uvicorn.Config(
        create_app(service),
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=GOODBYE_SECONDS,
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_ping_timeout=stall_seconds if math.isfinite(stall_seconds) else None,
        ws_per_message_deflate=False,  # it would compress all audio on the event loop's thread
    )


async def _run(service: Service, listener: socket.socket) -> str | None:
    """Loads and serves. Returns what was wrong with the engine, or None after an orderly stop."""
    http = _Uvicorn(uvicorn_config(service))
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, _stop, service, signals, number)
    serving = asyncio.ensure_future(http.serve([listener]))
    try:
        loading = asyncio.wrap_future(in_background(service.load))
        while not loading.done():
            if signals:
                return None
            await asyncio.wait([loading], timeout=TICK_SECONDS)
        loading.result()
        host, port = listener.getsockname()[:2]
        log.info("Serving %s at %s", service.model_name, url_of(host, port))
        return await _watch(service, signals, http.server_state.tasks)
    finally:
        if requests := http.server_state.tasks:  # uvicorn would close each WebSocket before its last error
            await asyncio.wait(requests, timeout=LAST_EVENT_SECONDS)
        http.should_exit = True
        await serving


def _stop(service: Service, signals: list[int], number: int) -> None:
    log.info("Stopping, on %s", signal.Signals(number).name)
    service.lifecycle.state = "stopping"
    signals.append(number)


async def _watch(service: Service, signals: list[int], requests: Collection[object]) -> str | None:
    """Watches the engine, and returns its problem. A signal starts a drain, which a second one cuts short."""
    deadline = None
    while not (problem := service.check_engine()):
        if signals:
            deadline = deadline or time.monotonic() + service.config.drain_seconds
            if not requests or len(signals) > 1 or time.monotonic() > deadline:
                service.lifecycle.abort(
                    HttpError(503, "server_stopping", "The server stopped before this reply was done.")
                )
                return None
        await asyncio.sleep(TICK_SECONDS)
    return problem
