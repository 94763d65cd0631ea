"""The check that keeps every client on the test's server."""

import socket

import pytest

pytestmark = pytest.mark.clients

QUIET_CLIENT = """
import contextlib, socket, sys
with contextlib.suppress(OSError):
    socket.socket().connect(("127.0.0.1", int(sys.argv[1])))
    print("connected")
"""


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def test_a_client_reaches_the_server_alone(python, port):
    assert python("-c", QUIET_CLIENT, port).stdout == "connected\n"
    with socket.create_server(("127.0.0.1", 0)) as other:
        with pytest.raises(AssertionError, match="other addresses"):
            python("-c", QUIET_CLIENT, other.getsockname()[1])
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
