"""The compose file is valid, and its commands work together as plain processes."""

import getpass
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from tests.helpers import assert_model_of, frame
from tests.serving import PROJECT, eventually, free_port, listens, plain_environment, program

SECRETS = {"STREAMPCA_TOKEN": "a-token", "STREAMPCA_MQTT_PASSWORD": "a pass word"}


def composed(secrets):
    command = [program("docker-compose"), "--profile", "cluster", "config", "--format", "json"]
    return subprocess.run(command, cwd=PROJECT, env=plain_environment() | secrets, capture_output=True, text=True)


@pytest.fixture
def services():
    done = composed(SECRETS)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["services"]


@pytest.fixture
def launch(services):
    """Runs a service's command, with loopback, free ports and local folders in place of a container's."""
    ports = {name: str(free_port()) for name in ("8000", "1883", "8786")}
    local = ports | {
        "0.0.0.0": "127.0.0.1",
        "//scheduler": "//127.0.0.1",
        "/app": str(PROJECT),
        "/data": "data",
        "$$": "$",
    }
    local["password_file passwords"] = f"password_file passwords\\nuser {getpass.getuser()}"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])

    def localized(command):
        return [re.sub("|".join(map(re.escape, local)), lambda found: local[found[0]], part) for part in command]

    def end(process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def start(name, *more):
        environment = plain_environment() | services[name].get("environment", {}) | {"PATH": path}
        environment |= {"STREAMPCA_MQTT_HOST": "127.0.0.1", "STREAMPCA_MQTT_PORT": ports["1883"]}
        process = subprocess.Popen(
            localized([*services[name]["command"], *more]), env=environment, start_new_session=True
        )
        stack.callback(end, process)
        return process

    start.ports, start.localized = ports, localized
    with ExitStack() as stack:
        yield start


def test_ports_are_on_loopback_and_no_secret_has_a_default(services):
    assert {port["host_ip"] for each in services.values() for port in each.get("ports", [])} == {"127.0.0.1"}
    assert [name for name, each in services.items() if each.get("profiles")] == ["scheduler", "worker"]
    for missing in SECRETS:
        done = composed(SECRETS | {missing: ""})
        assert (done.returncode != 0, missing in done.stderr) == (True, True)


def test_the_plant_feeds_the_service_until_it_alarms(launch):
    program("mosquitto")
    launch("broker")
    service = launch("service")
    eventually(lambda: listens(int(launch.ports["8000"])))
    url, token = f"http://127.0.0.1:{launch.ports['8000']}", {"Authorization": f"Bearer {SECRETS['STREAMPCA_TOKEN']}"}
    with httpx.Client(base_url=url, headers=token, timeout=60, trust_env=False) as http:
        eventually(lambda: 'mqtt_connected{model="pump"} 1' in http.get("/metrics").text)
        launch("plant", "--rate", "5000", "--rows", "3100")
        eventually(lambda: any(each["last"] > 3000 for each in http.get("/models/pump/alarms").json()["alarms"]))
        assert http.get("/models/pump/alarms").json()["alarms"][0]["causes"][0] == "bearing_temperature"
    dockerfile = (PROJECT / "Dockerfile").read_text()
    _, *check = launch.localized(json.loads(re.search(r"HEALTHCHECK.*\n\s*CMD (.*)", dockerfile)[1]))
    assert subprocess.run([sys.executable, *check]).returncode == 0
    service.terminate()
    assert service.wait(60) == 0
    assert subprocess.run([sys.executable, *check], capture_output=True).returncode != 0


def test_the_cluster_profile_runs_a_fit(launch, cli):
    launch("scheduler")
    launch("worker", "--host", "127.0.0.1")
    frame().to_parquet("rows.parquet")
    eventually(lambda: listens(int(launch.ports["8786"])))
    from distributed import Client

    address = f"tcp://127.0.0.1:{launch.ports['8786']}"
    with Client(address, set_as_default=False) as client:
        client.wait_for_workers(1, 90)
    assert_model_of(cli.fit("rows.parquet", "--scheduler", address), frame())
