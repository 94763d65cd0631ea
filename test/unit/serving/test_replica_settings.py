"""What replicas decide without a running Ray. No test here starts it."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import yaml

from qwen25_omni_neuron.compilation.folder import MANIFEST
from qwen25_omni_neuron.errors import EngineError, InputError
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.replicas.cores import cores_for, count_replicas, own_chips, share_of_threads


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
    assert [count_replicas("auto", cores, {"neuron_cores": 64.0}) for cores in (4, 8)] == [16, 8]
    assert count_replicas("3", 0, {}) == 3
    assert share_of_threads({"CPU": 192.0, "neuron_cores": 64.0}, 4, 160) == 12
    assert share_of_threads({"CPU": 192.0, "neuron_cores": 64.0}, 4, 2) == 96
    assert share_of_threads({"CPU": 2.0}, 0, 3) == 1


@pytest.mark.parametrize(
    ("replicas", "cores", "said"), [("auto", 0, "cpu build"), ("auto", 4, "neuron-ls"), (0, 0, "1 or more")]
)
def test_counts_that_cannot_be(replicas, cores, said):
    with pytest.raises(InputError, match=said):
        count_replicas(replicas, cores, {"neuron_cores": 2.0})


@pytest.fixture
def build_application():
    return pytest.importorskip("qwen25_omni_neuron.serving.replicas.application").build


@pytest.mark.parametrize(
    "on", [{"backend": "neuron"}, {"backend": "neuron-native"}, {"place": {"dit": "neuron"}}]
)
def test_the_example_config_asks_for_whole_chips(build_application, compiled, tmp_path, monkeypatch, on):
    example = yaml.safe_load((Path(__file__).parents[3] / "examples" / "ray_serve.yaml").read_text())
    (entry,) = example["applications"]
    assert entry["import_path"] == f"{build_application.__module__}:{build_application.__name__}"
    manifest = Path(shutil.copy(Path(compiled) / MANIFEST, tmp_path))
    content = json.loads(manifest.read_text())
    content["settings"] |= {**on, "tensor_parallel_size": 2}
    manifest.write_text(json.dumps(content))
    monkeypatch.setenv("QWEN25_OMNI_API_KEY", "secret")
    args = entry["args"] | {"compiled": str(tmp_path), "replicas": "3", "drain_seconds": "7"}
    args |= {"served_model_name": ["omni", "tts-1"], "max_new_tokens": "9", "max_pixels": "3136"}
    config, engines, _ = build_application(args)._bound_deployment.init_args
    assert (config.api_key, config.drain_seconds) == ("secret", 7)
    assert (config.model_names, config.max_new_tokens, config.max_pixels) == (["omni", "tts-1"], 9, 3136)
    assert engines._bound_deployment.num_replicas == 3
    assert engines._bound_deployment.ray_actor_options["resources"] == {"neuron_cores": 4}


@pytest.mark.parametrize(
    ("args", "said"), [({"load_options": {"chips": "1"}}, "--chips"), ({"replica": 2}, "Unknown argument")]
)
def test_arguments_that_are_refused(build_application, compiled, args, said):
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
        front._Forwarded(replicas, b"")(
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
