"""The Kubernetes example against its schema, and both it and the image against what `serve` does."""

import copy
import json
import re

import kubernetes_validate
import pytest
import yaml
from click.testing import CliRunner
from fastapi.testclient import TestClient

from qwen25_omni_neuron.cli.main import cli
from qwen25_omni_neuron.serving import server
from qwen25_omni_neuron.serving.app import create_app
from qwen25_omni_neuron.serving.service import Service
from support.dockerfile import DOCKERFILE, image_environment, instructions

DEPLOYMENT, SERVICE = yaml.safe_load_all((DOCKERFILE.parent / "examples/kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
PROBES = [CONTAINER[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
IMAGE_VARIABLES = image_environment()
POD_VARIABLES = IMAGE_VARIABLES | {each["name"]: each.get("value", "given") for each in CONTAINER["env"]}
ERROR_SECONDS = server.LAST_EVENT_SECONDS + server.GOODBYE_SECONDS  # from the drain's end to the last error


def settings(variables):
    """What the image's command hands to the server, or None if it refuses to start."""
    (command,), given = instructions("CMD"), []
    ours = {name: value for name, value in variables.items() if name.startswith("QWEN25_OMNI_")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(server, "serve", given.append)
        CliRunner().invoke(cli, json.loads(command), env=ours)
    return given[0] if given else None


def status(config, state, path):
    service = Service(config)
    service.lifecycle.state = state
    return TestClient(create_app(service)).get(path).status_code


def patience(probe):
    """The least time from a probe's first failure to its verdict."""
    return probe["periodSeconds"] * (probe["failureThreshold"] - 1)


@pytest.mark.parametrize("version", ["1.30", "1.37"])
@pytest.mark.parametrize("resource", [DEPLOYMENT, SERVICE], ids=["Deployment", "Service"])
def test_the_example_fits_the_schema(resource, version):
    assert kubernetes_validate.validate(resource, version, strict=True) == version


@pytest.mark.parametrize(("key", "value"), [("livenesProbe", {}), ("env", [{"name": "A", "value": 90}])])
def test_the_schema_refuses_a_broken_copy(key, value):
    broken = copy.deepcopy(DEPLOYMENT)
    broken["spec"]["template"]["spec"]["containers"][0][key] = value
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(broken, "1.37", strict=True)


@pytest.mark.parametrize("name", [name for name in POD_VARIABLES if name.startswith("QWEN25_OMNI_")])
def test_serve_reads_each_variable(name):
    assert settings(POD_VARIABLES | {name: "7"}) != settings(POD_VARIABLES)


def test_the_image_serves_only_with_a_key_or_allow_anonymous():
    assert settings(IMAGE_VARIABLES) is None
    assert settings(IMAGE_VARIABLES | {"QWEN25_OMNI_API_KEY": "", "QWEN25_OMNI_ALLOW_ANONYMOUS": "0"}) is None
    assert settings(IMAGE_VARIABLES | {"QWEN25_OMNI_API_KEY": "key"}).api_key == "key"


def test_the_image_meets_sagemakers_contract():
    recipe = (DOCKERFILE.parent / "docs/deployment.md").read_text()
    config = settings(IMAGE_VARIABLES | dict(re.findall(r'"(QWEN25_OMNI_\w+)": "(\w+)"', recipe)))
    assert instructions("ENTRYPOINT") == ['["qwen25-omni"]'] and instructions("CMD") == ['["serve"]']
    assert (config.host, config.port, config.api_key) == ("0.0.0.0", 8080, None)
    assert config.drain_seconds + ERROR_SECONDS <= 30
    assert status(config, "loading", "/ping") == 503
    assert not instructions("USER")


def test_the_ports_agree():
    (port,) = CONTAINER["ports"]
    checked = re.search(r":(\d+)/health", instructions("HEALTHCHECK")[0])[1]
    assert port["containerPort"] == settings(POD_VARIABLES).port == int(checked)
    assert instructions("EXPOSE") == [checked]
    assert {probe["httpGet"]["port"] for probe in PROBES} == {port["name"]}
    assert [each["targetPort"] for each in SERVICE["spec"]["ports"]] == [port["name"]]
    assert SERVICE["spec"]["selector"] == DEPLOYMENT["spec"]["template"]["metadata"]["labels"]


def test_the_services_own_variables_stay_out():
    injected = SERVICE["metadata"]["name"].upper().replace("-", "_") + "_PORT"
    assert settings(POD_VARIABLES | {injected: "tcp://10.0.0.1:80"}) is None
    assert POD["enableServiceLinks"] is False


@pytest.mark.parametrize("state", ["loading", "stopping"])
def test_the_probes_need_no_key_and_see_a_server_that_is_not_ready(state):
    config = settings(POD_VARIABLES)
    assert config.api_key
    assert {status(config, state, probe["httpGet"]["path"]) for probe in PROBES} == {503}


def test_nothing_cuts_a_load_or_a_drain_short():
    pause = CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"]
    stop = pause + settings(POD_VARIABLES).drain_seconds + ERROR_SECONDS + server.CLOSE_SECONDS
    assert stop <= POD["terminationGracePeriodSeconds"] <= patience(CONTAINER["livenessProbe"])
    assert patience(CONTAINER["startupProbe"]) < DEPLOYMENT["spec"]["progressDeadlineSeconds"]


def test_the_model_is_mounted_read_only_where_the_server_looks():
    config = settings(POD_VARIABLES)
    (folder,) = [mount["mountPath"] for mount in CONTAINER["volumeMounts"] if mount.get("readOnly")]
    assert (config.compiled, config.load_options["weights"]) == (f"{folder}/compiled", f"{folder}/weights")
