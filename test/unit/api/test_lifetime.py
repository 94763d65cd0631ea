"""A loaded model while its components load, its files change, its process forks, and after it closes."""

import gc
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from safetensors.torch import load_file, save_file

from qwen25_omni_neuron import EngineError, Omni
from qwen25_omni_neuron.compilation.recipes import CATALOG
from support.builds import user
from support.media import picture
from support.spying import held_weights, wait_until

HELLO, SEEN = user("Hello"), user({"image": picture()})


@pytest.fixture(scope="module")
def folders(build, standin, compiled):
    return {1: compiled, 2: build(standin, tensor_parallel_size=2)}


def tokens(omni, messages=HELLO):
    return omni.generate(messages, max_new_tokens=3).token_ids


@pytest.fixture
def held_vision(tmp_path, monkeypatch):
    """The vision encoder's load makes the file `reached`, and waits for the file `released`."""
    component = CATALOG["vision"]
    weights = partial(held_weights, tmp_path, component.rank_weights)
    monkeypatch.setattr(component, "rank_weights", weights)
    yield tmp_path / "reached", tmp_path / "released"
    (tmp_path / "released").touch()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_load_holds_up_nobody_and_ctrl_c_stops_only_its_request(ranks, folders, held_vision, omni):
    reached, released = held_vision
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

    def meanwhile():
        try:
            wait_until(reached.exists)
            return tokens(loaded)
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with Omni.load(folders[ranks], progress=False) as loaded, ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyboardInterrupt):
            other = pool.submit(meanwhile)
            tokens(loaded, SEEN)
        signal.signal(signal.SIGINT, handler)
        released.touch()
        assert other.result() == tokens(loaded) == tokens(omni)
        assert tokens(loaded, SEEN) == tokens(omni, SEEN)


def test_closing_stops_a_load(compiled, held_vision):
    reached, released = held_vision
    loaded = Omni.load(compiled, progress=False)
    with ThreadPoolExecutor(2) as pool:
        request = pool.submit(tokens, loaded, SEEN)
        wait_until(reached.exists)
        closing = pool.submit(loaded.close)
        wait_until(lambda: loaded.engine.model._closed)
        released.touch()
        closing.result(60)
        assert request.exception(60).code == "closed"


FORKING_SCRIPT = """
import os, sys
from qwen25_omni_neuron import EngineError, Omni
messages = [{"role": "user", "content": "Hello"}]
omni = Omni.load(sys.argv[1], progress=False)
stream = omni.stream(messages, max_new_tokens=3)
if (child := os.fork()) == 0:
    for use in (lambda: omni.generate(messages), lambda: next(stream)):
        try:
            use()
        except EngineError as error:
            print(error.code, flush=True)
    omni.close()
    sys.exit()
os.waitpid(child, 0)
print(list(stream)[-1].token_ids, omni.generate(messages, max_new_tokens=3).token_ids)
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_forked_child_gets_an_error_and_leaves_the_parent_alone(ranks, folders, omni):
    printed = subprocess.check_output(
        [sys.executable, "-c", FORKING_SCRIPT, folders[ranks]], text=True, timeout=240
    )
    assert printed.splitlines() == ["forked", "forked", f"{tokens(omni)} {tokens(omni)}"]


def retrain(folder):
    time.sleep(0.02)  # a file's time may be this coarse
    for shard in folder.glob("*.safetensors"):
        save_file({name: -tensor for name, tensor in load_file(shard).items()}, folder / "new")
        (folder / "new").replace(shard)


@pytest.mark.parametrize("change", [retrain, shutil.rmtree])
def test_weights_that_change_after_loading_are_never_mixed_in(change, compiled, standin, omni, tmp_path):
    weights, embedding = shutil.copytree(standin, tmp_path / "weights"), omni.encode({"image": picture()})
    with Omni.load(compiled, weights=weights, progress=False) as loaded:
        change(weights)
        for messages, options in [
            (SEEN, {}),
            (HELLO, {"voice": "Ethan"}),
            (user({"image_embeds": embedding}), {}),
        ]:
            with pytest.raises(EngineError, match="replaced or removed since the model was loaded") as caught:
                loaded.generate(messages, max_new_tokens=1, **options)
            assert caught.value.code == "weights_replaced"
        assert tokens(loaded) == tokens(omni)


def test_closing_frees_the_weights_though_streams_are_kept(compiled):
    loaded = Omni.load(compiled, preload=True, progress=False)
    runners = [weakref.ref(loaded.engine.model.runner(name)) for name in (*CATALOG, "vocoder")]
    finished = loaded.stream(
        SEEN, voice="Ethan", max_new_tokens=2, max_speech_tokens=2, speech_quality="fast"
    )
    list(finished)
    running_and_waiting = [loaded.stream(SEEN, voice="Ethan", max_new_tokens=900) for _ in range(6)]
    next(running_and_waiting[0])
    loaded.close()
    gc.collect()
    assert [runner() for runner in runners] == [None] * 6
