"""`make check-manifests`: the systemd unit and the Kubernetes manifest, as far as can be told without running them."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import kubernetes_validate
import pytest
import yaml

from averager import limits
from averager.config.settings import ServeSettings
from averager.config.sources import serve_settings, variable_warnings
from averager.keeper.keeper import _WRITING_SECONDS
from averager.peer.attachment import LINGER_SECONDS

DEPLOY = Path(__file__).parents[2] / "deploy"
SERVICE, STATEFUL_SET = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
POD = STATEFUL_SET["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
UNIT = (DEPLOY / "averager.service").read_text()
PORTS = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}
SHUTDOWN_SECONDS = 2 * LINGER_SECONDS + _WRITING_SECONDS  # the peer lingers for peers, and again for trainers


def in_unit(key: str) -> str:
    (value,) = re.findall(rf"^{key}=(.*)$", UNIT, re.MULTILINE)
    return value


@pytest.fixture
def settings(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> ServeSettings:
    """What `averager serve` makes of the first pod's environment."""
    for variable in CONTAINER["env"]:
        value = variable.get("value", "").replace("$(POD)", "averager-0").replace("$(NAMESPACE)", "lab")
        monkeypatch.setenv(variable["name"], value)
    (mount,) = (mount for mount in CONTAINER["volumeMounts"] if mount["name"] == "secret")
    (tmp_path / "secret").write_text("the secret of this test\n")
    monkeypatch.setenv(
        "AVERAGER_SECRET_FILE", os.environ["AVERAGER_SECRET_FILE"].replace(mount["mountPath"], str(tmp_path))
    )
    return serve_settings(None)


def test_systemd_finds_no_fault_with_the_unit(tmp_path: Path) -> None:
    unit = tmp_path / "averager.service"
    unit.write_text(UNIT.replace("/opt/averager", sys.prefix))
    verdict = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert verdict.returncode == 0, verdict.stderr
    assert unit.name not in verdict.stderr  # a misspelt key is only a warning


def test_the_unit_allows_an_open_file_for_every_call_that_a_peer_admits() -> None:
    assert int(in_unit("LimitNOFILE")) > limits.STREAMS + limits.PEERS


def test_the_unit_keeps_a_run_in_the_folder_that_systemd_makes(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("AVERAGER_SECRET", "the secret of this test")
    config = DEPLOY / Path(in_unit("ExecStart").partition(" --config ")[2]).name
    assert serve_settings(str(config)).keep
    assert in_unit("Environment=AVERAGER_STATE_DIR") == f"%S/{in_unit('StateDirectory')}"


def test_a_keeper_is_given_time_to_write_its_queue() -> None:
    assert int(in_unit("TimeoutStopSec")) > SHUTDOWN_SECONDS
    assert POD["spec"]["terminationGracePeriodSeconds"] > SHUTDOWN_SECONDS


@pytest.mark.parametrize("resource", [SERVICE, STATEFUL_SET], ids=lambda resource: resource["kind"])
def test_the_resource_fits_the_schema(resource: dict[str, Any]) -> None:
    kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)


def test_the_service_is_headless_and_selects_the_pods() -> None:
    assert SERVICE["spec"]["clusterIP"] == "None"
    assert SERVICE["metadata"]["name"] == STATEFUL_SET["spec"]["serviceName"]
    assert SERVICE["spec"]["selector"] == STATEFUL_SET["spec"]["selector"]["matchLabels"] == POD["metadata"]["labels"]
    assert {port["name"]: port["port"] for port in SERVICE["spec"]["ports"]} == PORTS


def test_a_pod_advertises_its_own_name_and_joins_every_replica(settings: ServeSettings) -> None:
    name, spec = STATEFUL_SET["metadata"]["name"], STATEFUL_SET["spec"]
    pods = [f"{name}-{index}.{spec['serviceName']}" for index in range(spec["replicas"])]
    assert not variable_warnings()
    assert settings.listen == ("0.0.0.0", PORTS["grpc"])
    assert settings.advertise.host == f"{pods[0]}.lab.svc"
    assert list(settings.join) == [(pod, PORTS["grpc"]) for pod in pods]


def test_each_pod_keeps_a_run_on_a_volume_of_its_own_that_it_can_write(settings: ServeSettings) -> None:
    (claim,) = STATEFUL_SET["spec"]["volumeClaimTemplates"]
    mounts = {mount["name"]: Path(mount["mountPath"]) for mount in CONTAINER["volumeMounts"]}
    assert settings.keep
    assert settings.state_dir == mounts[claim["metadata"]["name"]]
    assert f"\nUSER {POD['spec']['securityContext']['fsGroup']}\n" in (DEPLOY / "Dockerfile").read_text()


@pytest.mark.parametrize("probe", ["startupProbe", "readinessProbe", "livenessProbe"])
def test_the_probe_asks_where_the_peer_answers(probe: str, settings: ServeSettings) -> None:
    request = CONTAINER[probe]["httpGet"]
    assert request["path"] == "/healthz"
    assert settings.http == ("0.0.0.0", PORTS[request["port"]])
