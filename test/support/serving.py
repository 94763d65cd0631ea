"""A real server on loopback, in a thread of the test's process."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import httpx
import openai
import pytest
import uvicorn
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from qwen25_omni_neuron.background import in_background
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.server import listen, uvicorn_config
from qwen25_omni_neuron.serving.service import Service
from support.hub import TURN_MODEL
from support.spying import wait_until

MODEL = "omni"


@dataclass
class Running:
    url: str
    service: Service | None = None  # None where the server is in other processes
    loop: asyncio.AbstractEventLoop | None = None

    def client(self, api_key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0)


@contextmanager
def unread_request(url, body):
    """Sends a chat request and reads nothing. The client leaves when the block ends."""
    data = json.dumps(body)
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as client:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        client.sendall((head + data).encode())
        yield


def dial(server, query="", **options):
    """A bare WebSocket to the Realtime route."""
    url = f"{server.url.replace('http', 'ws')}/v1/realtime{query}"
    return connect(url, proxy=None, open_timeout=120, **options)


def socket_of(call):
    """The bare WebSocket under the official client."""
    return call.connection._connection


def next_event(connection):
    return json.loads(connection.recv(120))


def refusal(server, **options):
    """The status and code with which a handshake is refused."""
    with pytest.raises(InvalidStatus) as refused, dial(server, **options):
        pass
    response = refused.value.response
    return response.status_code, json.loads(response.body)["error"]["code"]


def ending(connection):
    """Reads until the server closes. Returns the code of its last event, an error, and the close code."""
    with suppress(ConnectionClosed):
        while True:
            last = next_event(connection)
    return last["error"]["code"], connection.close_code


def drop(connection):
    """Cuts a WebSocket with no closing handshake."""
    connection.socket.shutdown(socket.SHUT_RDWR)


def open_sessions(service):
    return service.metrics.registry.get_sample_value("qwen25_omni_sessions")


def check_message_limit(server):
    """A message of 16 MiB is read, and one byte more ends the session."""
    clear = json.dumps({"type": "input_audio_buffer.clear"})
    with dial(server) as connection:
        assert next_event(connection)["type"] == "session.created"
        connection.send(clear.ljust(16 << 20))
        assert next_event(connection)["type"] == "input_audio_buffer.cleared"
        with pytest.raises(ConnectionClosed):
            connection.send(clear.ljust((16 << 20) + 1))
            next_event(connection)


@contextmanager
def running_server(compiled, **settings):
    settings = {"served_model_name": MODEL, "load_options": {"progress": False}, **settings}
    settings.setdefault("turn_model", TURN_MODEL)
    service = Service(ServerConfig(compiled=str(compiled), **settings))
    in_background(service.load).result()  # Playwright keeps an event loop running on this thread
    http = uvicorn.Server(uvicorn_config(service))
    http.config.timeout_graceful_shutdown = 1
    with listen(replace(service.config, host="127.0.0.1", port=0)) as listener:
        thread = threading.Thread(target=http.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: http.started)
            yield Running(
                f"http://127.0.0.1:{listener.getsockname()[1]}", service, http.servers[0].get_loop()
            )
        finally:
            http.should_exit = True
            thread.join()
            service.close()
