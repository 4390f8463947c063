"""The service and Mosquitto as real processes on loopback."""

import getpass
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from tests.helpers import COMMAND

PROJECT = Path(__file__).parents[1]


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.04)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


def program(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or pytest.skip(f"{name} is not installed")


def plain_environment():
    return {name: value for name, value in os.environ.items() if not name.startswith("STREAMPCA_")}


class Process:
    process = None

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(90)

    def kill(self):
        return self.stop(signal.SIGKILL)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        if self.process is not None:
            self.kill()


class Service(Process):
    """Each start takes a free port, so `http` must be looked up again after a restart."""

    def __init__(self, config="", folder=".", wrapper=(), **environment):
        self.wrapper = wrapper
        self.place, self.environment = Path(folder).absolute(), environment
        self.folder, self.log = self.place / "models", self.place / "service.log"
        (self.place / "service.toml").write_text(f"commit_every = 0.05\n{config}")

    def start(self):
        arguments = ["serve", self.folder, "--port", "0", "--config", self.place / "service.toml"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*self.wrapper, *COMMAND, *arguments], stderr=log, env=plain_environment() | self.environment
            )
        eventually(lambda: "Serving" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        self.url = re.search(r"http://127\.0\.0\.1:\d+", self.log.read_text())[0]
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=False)
        return self

    def create(self, name, **settings):
        answer = self.http.put(f"/models/{name}", json=settings)
        assert answer.status_code == 201, answer.text

    def post(self, name, rows, **options):
        body = rows.to_dict("records") if hasattr(rows, "to_dict") else rows
        answer = self.http.post(f"/models/{name}/rows", json=body, **options)
        assert answer.status_code == 202, answer.text
        return answer.json()

    def get(self, path, **parameters):
        answer = self.http.get(path, params=parameters)
        assert answer.status_code == 200, answer.text
        return answer.json()

    def settled(self, name, **expected):
        """The model, once nothing is pending."""
        wanted, shown = {"pending": 0, "problem": None, **expected}, {}

        def reached():
            shown.update(self.get(f"/models/{name}"))
            return all(shown[key] == value for key, value in wanted.items())

        try:
            eventually(reached)
        except AssertionError:
            pytest.fail(f"{ {key: shown.get(key) for key in wanted} }\n{self.log.read_text()}")
        return shown


class Broker(Process):
    """Mosquitto with the config that is shipped."""

    def __init__(self, more="allow_anonymous true", folder="broker"):
        self.port, self.folder = free_port(), Path(folder).absolute()
        self.folder.mkdir()
        own = f"user {getpass.getuser()}\nlistener {self.port} 127.0.0.1\n{more}\n"
        (self.folder / "conf").write_text((PROJECT / "configs/mosquitto.conf").read_text() + own)

    def start(self):
        command = [program("mosquitto"), "-c", "conf"]
        self.process = subprocess.Popen(command, cwd=self.folder, stderr=subprocess.DEVNULL)
        eventually(lambda: listens(self.port))
        return self

    @contextmanager
    def client(self, prepare=lambda client: None):
        client = Client(CallbackAPIVersion.VERSION2)
        client.max_inflight_messages = 200
        prepare(client)
        client.connect("127.0.0.1", self.port)
        client.loop_start()
        try:
            eventually(client.is_connected)
            yield client
        finally:
            client.disconnect()
            client.loop_stop()

    def publish(self, messages, prepare=lambda client: None):
        with self.client(prepare) as client:
            for number, (topic, payload) in enumerate(messages, 1):
                sent = client.publish(topic, payload, qos=1)
                if number % 200 == 0:
                    sent.wait_for_publish(60)
            sent.wait_for_publish(60)
            assert sent.is_published()
