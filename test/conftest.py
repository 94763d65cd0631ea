"""Stand-ins, builds and references, each made once for the whole run."""

import logging
import os
from functools import cache
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings

from qwen25_omni_neuron import Omni, compile_model
from qwen25_omni_neuron.backends.catalog import BACKENDS
from qwen25_omni_neuron.engine.pacing.timings import Timings
from qwen25_omni_neuron.progress import log
from qwen25_omni_neuron.standin import write_standin
from support.builds import SMALL
from support.hub import CHAT_MODEL, TURN_MODEL, require_chat_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["QWEN25_OMNI_TURN_MODEL"] = TURN_MODEL

# These need the newest environment, which `make test-install` makes.
collect_ignore = ["install", "native"] if torch.__version__ < "2.13" else []


def pytest_addoption(parser):
    group = parser.getgroup("integration", "what test/integration runs on")
    group.addoption("--model", help="A checkpoint folder or a hub name. Default: a stand-in.")
    group.addoption("--backend", choices=list(BACKENDS), help="Default: cpu.")
    group.addoption("--compiled", metavar="DIR", help="Use this build as it is, or make it if there is none.")


@pytest.fixture(autouse=True)
def log_of_a_library():
    """Undoes what a server in this process has done to the log."""
    yield
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)
    logging.root.setLevel(logging.WARNING)
    logging.captureWarnings(False)


@pytest.fixture
def dirty_memory():
    """Makes `torch.empty` and its kin give NaN, as reused memory does only now and then."""
    torch.use_deterministic_algorithms(True)
    assert torch.empty(1).isnan()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def standin_of(tmp_path_factory):
    """A tiny checkpoint with the head layout of "7b" or "3b". Copy it before you change it."""

    @cache
    def write(layout):
        folder = tmp_path_factory.mktemp("standin") / layout
        write_standin(folder, layout=layout)
        return folder

    return write


@pytest.fixture(scope="session")
def standin(standin_of):
    return standin_of("7b")


@pytest.fixture(scope="session")
def reference_of(standin_of):
    from support.reference import Reference  # the newest environment cannot import the oracle

    return cache(lambda layout: Reference(standin_of(layout)))


@pytest.fixture(scope="session")
def reference(reference_of):
    return reference_of("7b")


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Compiles a checkpoint for `cpu` into a new folder, with small buckets unless told otherwise."""

    def compile_small(checkpoint, **settings):
        return compile_model(checkpoint, tmp_path_factory.mktemp("compiled"), **{**SMALL, **settings})

    return compile_small


@pytest.fixture(scope="session")
def compiled(build, standin):
    return build(standin)


@pytest.fixture(scope="module")
def omni(compiled):
    """One for each file, so that no file finds another's prompts in the cache."""
    with Omni.load(compiled, progress=False) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def trained_standin(tmp_path_factory):
    require_chat_model()
    folder = tmp_path_factory.mktemp("standin") / "trained"
    write_standin(folder, thinker=CHAT_MODEL)
    return folder


@pytest.fixture(scope="session", autouse=True)
def instant_machine():
    """The engine keeps no timing, so it holds no sound back, however slow or busy this machine is.

    This lasts the whole run, since an engine can finish a call between two tests. It yields the real method.
    """
    note = Timings.note
    with patch.object(Timings, "note", lambda *_: None):
        yield note


@pytest.fixture(autouse=True)
def timings_if_paced(request, monkeypatch, instant_machine):
    if request.node.get_closest_marker("paced"):
        monkeypatch.setattr(Timings, "note", instant_machine)
