import pytest

from support.serving import open_sessions
from support.spying import wait_until


@pytest.fixture
def configure(server, monkeypatch):
    """Changes the shared server's settings for one test. The guard holds the same object."""
    config = server.service.config
    yield lambda **settings: [monkeypatch.setitem(vars(config), *each) for each in settings.items()]
    wait_until(lambda: not open_sessions(server.service))


@pytest.fixture
def seen(server, monkeypatch):
    """The messages of each request that reaches the engine."""
    requests, stream = [], server.service.stream

    def noting(messages, *arguments, **options):
        requests.append(messages)
        return stream(messages, *arguments, **options)

    monkeypatch.setattr(server.service, "stream", noting)
    return requests
