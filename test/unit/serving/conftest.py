import httpx
import pytest

from support.serving import running_server


@pytest.fixture(scope="module")
def server(compiled):
    """One for each file, since the files that a worker has run before differ from run to run."""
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
