"""A test module gets the fixture with `pytest_plugins = ["support.neuron_double.fixtures"]`."""

import pytest

from support.neuron_double import installed


@pytest.fixture
def sdk(tmp_path_factory):
    with installed(tmp_path_factory.mktemp("sdk")) as double:
        yield double
