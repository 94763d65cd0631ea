import httpx
import pytest

from support.serving import running_server


@pytest.fixture(scope="session")
def server(compiled):
    with running_server(compiled) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=60) as http:
        yield http
