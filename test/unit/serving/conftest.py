import pytest

from support.serving import running_server


@pytest.fixture(scope="session")
def server(compiled):
    with running_server(compiled) as running:
        yield running
