"""What replicas decide without a running Ray. No test here starts it."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from unittest.mock import AsyncMock, MagicMock

import pytest
import yaml

from qwen25_omni_neuron.backends.catalog import BACKENDS
from qwen25_omni_neuron.cli.main import cli
from qwen25_omni_neuron.compilation.folder import MANIFEST
from qwen25_omni_neuron.errors import EngineError, InputError
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.replicas.cores import cores_for, own_chips
from qwen25_omni_neuron.serving.replicas.resources import count_replicas, share_of_threads
from support.gpu_double import GpuBackend

CHIP, GPU = {"neuron_cores": 4}, {"GPU": 1}


@pytest.mark.parametrize(
    ("given", "count", "visible", "port"),
    [("0,1,2,3", 4, "0-3", 62182), ("10,8,11,9", 4, "8-11", 62190), ("11,4,5,10,9,8,7,6", 8, "4-11", 62186)],
)
def test_cores_in_any_order_become_whole_chips(given, count, visible, port):
    environment = {"NEURON_RT_VISIBLE_CORES": given, "NEURON_RT_ROOT_COMM_ID": "localhost:1"}
    own_chips(environment, count)
    assert environment == {"NEURON_RT_VISIBLE_CORES": visible, "NEURON_RT_ROOT_COMM_ID": f"localhost:{port}"}


@pytest.mark.parametrize("given", ["", "2,3,4,5", "0,1,2,4", "0,1,2", "0,1,2,3,4"])
def test_cores_that_are_no_chip_are_refused(given):
    with pytest.raises(EngineError, match="multiples of 4"):
        own_chips({"NEURON_RT_VISIBLE_CORES": given}, 4)


def test_counts():
    assert [cores_for(size) for size in (1, 2, 4, 8)] == [4, 4, 4, 8]
    trn2 = {"CPU": 192.0, "neuron_cores": 64.0}
    assert [count_replicas("auto", {"neuron_cores": cores}, trn2) for cores in (4, 8)] == [16, 8]
    assert count_replicas("3", {}, {}) == 3
    assert [share_of_threads(trn2, CHIP, replicas) for replicas in (160, 2)] == [12, 96]
    assert share_of_threads({"CPU": 2.0}, {}, 3) == 1


def test_counts_of_gpus():
    host = {"CPU": 64.0, "GPU": 8.0}
    assert count_replicas("auto", GPU, host) == 8
    assert count_replicas("auto", GPU | CHIP, host | {"neuron_cores": 8.0}) == 2
    assert [share_of_threads(host, GPU, replicas) for replicas in (32, 2)] == [8, 32]


@pytest.mark.parametrize(
    ("replicas", "needs", "said"),
    [
        ("auto", {}, "cpu build"),
        ("auto", CHIP, "neuron-ls"),
        ("auto", GPU, "nvidia-smi"),
        (0, {}, "1 or more"),
    ],
)
def test_counts_that_cannot_be(replicas, needs, said):
    with pytest.raises(InputError, match=said):
        count_replicas(replicas, needs, {"neuron_cores": 2.0})


@pytest.fixture
def manifest_with(compiled, tmp_path, monkeypatch):
    """Writes a folder that holds only a manifest, with these settings changed."""
    monkeypatch.setitem(BACKENDS, "cuda", GpuBackend)

    def write(**settings):
        content = json.loads((Path(compiled) / MANIFEST).read_text())
        content["settings"] |= settings
        (tmp_path / MANIFEST).write_text(json.dumps(content))
        return str(tmp_path)

    return write


@pytest.fixture
def build_application():
    return pytest.importorskip("qwen25_omni_neuron.serving.replicas.application").build


@pytest.mark.parametrize(
    "on", [{"backend": "neuron"}, {"backend": "neuron-native"}, {"place": {"dit": "neuron"}}]
)
def test_the_example_config_asks_for_whole_chips(build_application, manifest_with, monkeypatch, on):
    example = yaml.safe_load((Path(__file__).parents[3] / "examples" / "ray_serve.yaml").read_text())
    (entry,) = example["applications"]
    assert entry["import_path"] == f"{build_application.__module__}:{build_application.__name__}"
    folder = manifest_with(**on, tensor_parallel_size=2)
    monkeypatch.setenv("QWEN25_OMNI_API_KEY", "secret")
    args = entry["args"] | {"compiled": folder, "replicas": "3", "drain_seconds": "7"}
    args |= {"served_model_name": ["omni", "tts-1"], "max_new_tokens": "9", "max_pixels": "3136"}
    args |= {"repetition_penalty": "1.1", "exact_prompt": "true"}
    config, engines, _ = build_application(args)._bound_deployment.init_args
    assert (config.api_key, config.drain_seconds) == ("secret", 7)
    assert (config.repetition_penalty, config.exact_prompt) == (1.1, True)
    assert (config.model_names, config.max_new_tokens, config.max_pixels) == (["omni", "tts-1"], 9, 3136)
    assert engines._bound_deployment.num_replicas == 3
    assert engines._bound_deployment.ray_actor_options["resources"] == {"neuron_cores": 4}


@pytest.mark.parametrize(("on", "gpus"), [({"backend": "cuda"}, 1), ({"place": {"dit": "cuda"}}, 1), ({}, 0)])
def test_a_replica_asks_for_a_gpu_if_its_build_uses_one(build_application, manifest_with, on, gpus):
    _, engines, _ = build_application({"compiled": manifest_with(**on)})._bound_deployment.init_args
    assert engines._bound_deployment.ray_actor_options == {"num_cpus": 0, "num_gpus": gpus, "resources": {}}


@pytest.mark.parametrize(
    ("replicas", "address", "said"),
    [
        (3, None, r"Ray has 2 of the resource GPU, and 3 replica\(s\) need 3.*at most 2"),
        (2, None, "deploys 2"),
        ("auto", None, "deploys 2"),
        (3, "a cluster", "deploys 3"),
    ],
)
def test_only_a_local_ray_refuses_more_replicas_than_gpus(
    manifest_with, monkeypatch, replicas, address, said
):
    launch = pytest.importorskip("qwen25_omni_neuron.serving.replicas.launch")

    def stop_before_deploying(_config, count, _threads):
        raise EngineError(f"deploys {count}")

    monkeypatch.setattr(launch, "application", stop_before_deploying)
    monkeypatch.setattr(launch, "_local_ray", nullcontext)
    monkeypatch.setattr(launch, "_joined", nullcontext)
    monkeypatch.setattr(launch.ray, "cluster_resources", lambda: {"CPU": 16.0, "GPU": 2.0})
    monkeypatch.setattr(launch.signal, "signal", lambda *_: None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    config = ServerConfig(compiled=manifest_with(backend="cuda"), host="127.0.0.1", port=0)
    with pytest.raises((InputError, EngineError), match=said):
        launch.serve_replicas(config, replicas, address)


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ({"load_options": {"chips": "1"}}, "--chips"),
        ({"replica": 2}, "Unknown argument"),
        ({"host": "0.0.0.0"}, "no key"),
        ({"host": "0.0.0.0", "allow_anonymous": "false"}, "no key"),
        ({"allow_anonymous": "perhaps"}, "allow_anonymous: .* boolean"),
    ],
)
def test_arguments_that_are_refused(build_application, compiled, monkeypatch, args, said):
    monkeypatch.delenv("QWEN25_OMNI_API_KEY", raising=False)
    with pytest.raises(InputError, match=said):
        build_application({"compiled": str(compiled), **args})


def test_ray_gets_a_home_that_stops_its_metadata_queries(tmp_path, monkeypatch):
    launch = pytest.importorskip("qwen25_omni_neuron.serving.replicas.launch")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".cache").mkdir()
    (tmp_path / ".cache" / "weights").write_text("kept")
    with launch._home_with_bootstrap():
        assert (Path.home() / "ray_bootstrap_config.yaml").read_text() == "{}"
        assert (Path.home() / ".cache" / "weights").read_text() == "kept"
    assert os.environ["HOME"] == str(tmp_path)
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".cache", "weights"]


@pytest.mark.parametrize(
    ("flag", "expected"), [("--replicas=2", ("0", "token")), ("--ray-address=auto", ("1", "disabled"))]
)
def test_only_a_local_ray_is_isolated_and_before_its_import(monkeypatch, flag, expected):
    pytest.importorskip("ray")
    given, seen = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_AUTH_MODE": "disabled"}, set()
    launch = ModuleType("qwen25_omni_neuron.serving.replicas.launch")
    launch.__getattr__ = lambda _: seen.add(tuple(map(os.environ.get, given))) or MagicMock()
    monkeypatch.setitem(sys.modules, launch.__name__, launch)
    monkeypatch.setattr(os, "environ", dict(os.environ) | given)
    cli.main(["serve", "folder", flag], standalone_mode=False)
    assert seen == {expected}


def test_a_cluster_that_wants_another_token_is_not_called_absent(monkeypatch):
    launch = pytest.importorskip("qwen25_omni_neuron.serving.replicas.launch")
    monkeypatch.setattr(launch.ray, "init", MagicMock(side_effect=launch.AuthenticationError("No token.")))
    with pytest.raises(EngineError, match="No token"), launch._joined("a cluster"):
        pass


@pytest.mark.parametrize("ending", ["dies", "falls silent"])
def test_a_replica_stops_a_reply_whose_front_is_gone(monkeypatch, ending):
    module = pytest.importorskip("qwen25_omni_neuron.serving.replicas.replica")
    liveness = pytest.importorskip("qwen25_omni_neuron.serving.replicas.liveness")
    monkeypatch.setattr(liveness, "PING_SECONDS", 0)
    pings, stopped_after = [], []

    async def ping():
        pings.append(None)
        if len(pings) == 2 and ending == "falls silent":
            monkeypatch.setattr(liveness, "ANSWER_SECONDS", 0)
        if len(pings) == 3:
            if ending == "dies":
                raise liveness.RayActorError
            await asyncio.Event().wait()

    async def endless_reply(*_):
        try:
            await asyncio.Event().wait()
        finally:
            stopped_after.append(len(pings))

    async def ask():
        replica, front = object.__new__(module.Replica), MagicMock()
        replica._app, front.__ray_ready__ = endless_reply, MagicMock(remote=ping)
        await asyncio.wait_for(anext(replica.answer(front, {}, b"", None)), 60)

    with pytest.raises(EngineError, match="front stopped answering"):
        asyncio.run(ask())
    assert stopped_after == [3]


def test_the_front_cancels_a_reply_whose_proxy_has_died():
    front = pytest.importorskip("qwen25_omni_neuron.serving.replicas.front")
    liveness = pytest.importorskip("qwen25_omni_neuron.serving.replicas.liveness")

    async def endless_reply():
        yield await asyncio.Event().wait()

    replicas = MagicMock()
    replicas.answer.remote.return_value.__aiter__ = lambda _: endless_reply()
    app = liveness.ProxyWatch(front._Forwarded(replicas, None, b""))
    request = app({"type": "http"}, AsyncMock(side_effect=liveness.RayActorError), AsyncMock())
    asyncio.run(asyncio.wait_for(request, 60))
    replicas.answer.remote.return_value.cancel.assert_called_once()


def test_an_inbox_limits_what_is_unread_and_not_what_has_passed(monkeypatch):
    module = pytest.importorskip("qwen25_omni_neuron.serving.replicas.inbox")
    monkeypatch.setattr(module, "MAX_UNREAD_BYTES", 10)
    messages = [{"type": "websocket.receive", "text": text} for text in ("first", "later")]

    async def fill():
        inbox = module.Inbox()
        for _ in range(3):
            inbox.put(messages)
            assert [await inbox.get(), await inbox.get()] == messages
        inbox.put(messages * 2)
        with pytest.raises(HttpError, match="more slowly"):
            await inbox.get()

    asyncio.run(fill())


@pytest.mark.parametrize(
    ("kind", "ends"), [(b"text/event-stream; charset=utf-8", True), (b"audio/mpeg", False)]
)
def test_a_death_in_mid_body_is_an_event_only_among_events(kind, ends):
    front = pytest.importorskip("qwen25_omni_neuron.serving.replicas.front")
    sent = []

    async def dying():
        yield {"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind)]}
        yield {"type": "http.response.body", "body": b"begun", "more_body": True}
        raise front.RayError

    async def send(message):
        sent.append(message)

    replicas = MagicMock()
    replicas.answer.remote.return_value.__aiter__ = lambda _: dying()
    asyncio.run(
        front._Forwarded(replicas, None, b"")(
            {"type": "http", "path": "/v1/chat/completions"}, asyncio.Event().wait, send
        )
    )
    assert (b"replica_died" in sent[-1]["body"]) == ends == (not sent[-1].get("more_body"))


def test_without_ray_the_server_imports_and_replicas_say_why_not():
    script = (
        "import sys; sys.modules['ray'] = None; import qwen25_omni_neuron.serving.server;"
        "from qwen25_omni_neuron.cli.main import main; main(['serve', 'folder', '--replicas', '2'])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode != 0
    assert "pip install '.[ray]'" in result.stderr
