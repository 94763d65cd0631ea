"""`serve --replicas`: start or join Ray, deploy, and take it all down at a signal."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import ray
import torch
from ray import serve
from ray.exceptions import AuthenticationError, RayError
from ray.serve.exceptions import RayServeException

from qwen25_omni_neuron.errors import EngineError
from qwen25_omni_neuron.progress import log
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.replicas.application import application, needs_of
from qwen25_omni_neuron.serving.replicas.resources import check_room, count_replicas
from qwen25_omni_neuron.serving.server import listen, log_start, url_of

NAME = "qwen25-omni"
STOP_SECONDS = 5  # for the replicas to hear that they are stopping
BOOTSTRAP = "ray_bootstrap_config.yaml"


def serve_replicas(config: ServerConfig, replicas: int | str, address: str | None) -> None:
    """Serves on the Ray cluster at `address`, or on a local one, until a signal comes."""
    needs = needs_of(config)
    log_start(config)
    if not address:
        with listen(config) as probe:
            config = replace(config, port=probe.getsockname()[1])
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray gives its proxy 15 s to start, which a busy machine misses, and then fails the deployment.
    os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")
    # It replaces a dead proxy after three failed checks, which by default take 30 s.
    os.environ.setdefault("RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S", "2")
    with suppress(KeyboardInterrupt), _joined(address) if address else _local_ray():
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # after Ray has set its own
        count = count_replicas(replicas, needs, ray.cluster_resources())
        if not address:  # a cluster may grow, but a local Ray cannot
            check_room(count, needs, ray.cluster_resources())
        app = application(config, count, None if address else max(1, torch.get_num_threads() // count))
        with suppress(TimeoutError):  # the proxy goes on starting, and the deployment waits for it again
            serve.start(http_options={"host": config.host, "port": config.port})
        try:
            _deploy(app)
            log.info("Serving %d replica(s) at %s", count, url_of(config.host, config.port))
            while True:
                time.sleep(1)
        finally:
            log.info("Stopping")
            _drain(config.drain_seconds)
    log.info("Stopped")


def _deploy(app: serve.Application) -> None:
    try:
        serve.run(app, name=NAME)
    except RuntimeError as error:
        raise EngineError(f"The replicas did not start. {error}") from error


def _drain(seconds: float) -> None:
    """Deletes only this application, since a cluster may run others. A second signal ends the wait."""
    deadline = time.monotonic() + seconds
    with suppress(RayError, RayServeException, TimeoutError):  # the replicas may have died, or never started
        if NAME in serve.status().applications:
            stopping = serve.get_deployment_handle("Replica", NAME).broadcast("stop")
            stopping.results(timeout_s=STOP_SECONDS, return_exceptions=True)
    serve.delete(NAME, _blocking=False)  # the blocking form gives up after a minute
    while NAME in serve.status().applications and time.monotonic() < deadline:
        time.sleep(0.2)


@contextmanager
def _joined(address: str) -> Iterator[None]:
    try:
        ray.init(address=address)
    except AuthenticationError as error:  # a ConnectionError, whose message has the cure
        raise EngineError(f"Cannot join the Ray cluster at {address}. {error}") from error
    except ConnectionError as error:
        raise EngineError(f"No Ray cluster answers at {address}. Check --ray-address.") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _local_ray() -> Iterator[None]:
    with _home_with_bootstrap():
        try:
            ray.init(address="local", include_dashboard=False)
            yield
        finally:
            ray.shutdown()


@contextmanager
def _home_with_bootstrap() -> Iterator[None]:
    """Points HOME at a temporary folder that has `BOOTSTRAP`, and links to the rest of the real home.

    Without that file, Ray queries three clouds' metadata addresses to learn where it runs.
    """
    home = Path.home()
    with TemporaryDirectory(prefix="qwen25-omni-home-") as folder:
        Path(folder, BOOTSTRAP).write_text("{}")
        for entry in home.glob("*"):
            if entry.name != BOOTSTRAP:
                Path(folder, entry.name).symlink_to(entry)
        os.environ["HOME"] = folder
        try:
            yield
        finally:
            os.environ["HOME"] = str(home)
