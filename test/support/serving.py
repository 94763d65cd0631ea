"""A real server on loopback, in a thread of the test's process."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import openai
import uvicorn

from qwen25_omni_neuron.background import in_background
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.server import uvicorn_config
from qwen25_omni_neuron.serving.service import Service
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


@contextmanager
def running_server(compiled, **settings):
    settings = {"served_model_name": MODEL, "load_options": {"progress": False}, **settings}
    service = Service(ServerConfig(compiled=str(compiled), **settings))
    in_background(service.load).result()  # Playwright keeps an event loop running on this thread
    http = uvicorn.Server(uvicorn_config(service))
    http.config.timeout_graceful_shutdown = 1
    with socket.create_server(("127.0.0.1", 0)) as listener:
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
