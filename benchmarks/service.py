"""The service on 50 columns, with the client on the same cores. A rate counts rows until they are committed.

STREAMPCA_BENCH_SECONDS sets the length of the run that shows whether memory and disk stay flat.
"""

from __future__ import annotations

import http.client
import io
import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import psutil
import pyarrow as pa
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from benchmarks.harness import COMMAND, Report, settle

WIDTH, MESSAGES, SINGLES = 50, 30_000, 2000
NAMES = [f"sensor_{index}" for index in range(WIDTH)]
LONG_RUN = float(os.environ.get("STREAMPCA_BENCH_SECONDS", 600))
SHORT_RUN = min(LONG_RUN / 4, 15)
STEADY_RATE = 200_000


def plant(rows: int, seed: int = 0) -> np.ndarray:
    mixing, random = np.random.default_rng(0).standard_normal((5, WIDTH)), np.random.default_rng(seed + 1)
    return 100 + random.standard_normal((rows, 5)) @ mixing + 0.3 * random.standard_normal((rows, WIDTH))


def as_npy(rows: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), rows)
    return file.getvalue()


def as_arrow(rows: np.ndarray) -> bytes:
    file, table = io.BytesIO(), pa.table(list(rows.T.copy()), NAMES)
    with pa.ipc.new_stream(file, table.schema) as stream:
        stream.write_table(table)
    return file.getvalue()


def as_json(rows: np.ndarray) -> bytes:
    return json.dumps([dict(zip(NAMES, row, strict=True)) for row in rows.tolist()]).encode()


def until(condition: Callable[[], Any], seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.05)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def listening(command: list[Any], port: int, folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    def answers() -> bool:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return True
        return False

    environment = {name: value for name, value in os.environ.items() if not name.startswith("STREAMPCA_")}
    with subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            until(answers, 60)
            yield process
        finally:
            process.terminate()


class Api:
    def __init__(self, port: int, process: subprocess.Popen[bytes]) -> None:
        self.port, self.process = port, psutil.Process(process.pid)
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)

    def call(self, verb: str, path: str, body: bytes | None = None) -> Any:
        key = {"Idempotency-Key": uuid4().hex}
        for _ in range(3000):
            self._connection.request(verb, path, body, key)
            answer = self._connection.getresponse()
            content = answer.read()
            if answer.status != 429:
                break
            time.sleep(0.05)
        if answer.status >= 300:
            raise RuntimeError(content)
        return json.loads(content) if content.startswith(b"{") else content

    def committed(self, name: str, rows: int) -> None:
        self._connection.close()  # it may have been idle for too long; the next call opens another
        wanted = {"name": name, "received": rows, "pending": 0}
        until(lambda: any(wanted.items() <= each.items() for each in self.call("GET", "/models")["models"]))


@contextmanager
def service(folder: Path, config: str = "") -> Iterator[Api]:
    (folder / "service.toml").write_text(config)
    port = free_port()
    settle()
    with listening([*COMMAND, "serve", "models", "--port", port, "--config", "service.toml"], port, folder) as process:
        yield Api(port, process)
    shutil.rmtree(folder / "models")


def batch_rate(folder: Path, encode: Callable[[np.ndarray], bytes], height: int) -> float:
    body, rows = encode(plant(height)), 0
    with service(folder) as api:
        api.call("PUT", "/models/m")
        began = time.perf_counter()
        while time.perf_counter() - began < SHORT_RUN:
            rows += api.call("POST", "/models/m/rows", body)["rows"]
        api.committed("m", rows)
        return rows / (time.perf_counter() - began)


def mqtt_rate(folder: Path) -> float:
    broker = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
    if broker is None:
        raise SystemExit("The service's benchmark needs Mosquitto.")
    port, shipped = free_port(), (Path(__file__).parents[1] / "configs/mosquitto.conf").read_text()
    own = f"user {psutil.Process().username()}\nlistener {port} 127.0.0.1\nallow_anonymous true\n"
    (folder / "mosquitto.conf").write_text(shipped + own)
    rows = enumerate(plant(MESSAGES).tolist())
    messages = [json.dumps({"id": number, **dict(zip(NAMES, row, strict=True))}) for number, row in rows]
    config = f"[mqtt]\nport = {port}\n[[mqtt.routes]]\ntopic = 'rows'\nmodel = 'm'"
    with listening([broker, "-c", "mosquitto.conf"], port, folder), service(folder, config) as api:
        until(lambda: b'mqtt_connected{model="m"} 1' in api.call("GET", "/metrics"))
        client = Client(CallbackAPIVersion.VERSION2)
        client.max_inflight_messages = 500
        client.connect("127.0.0.1", port)
        client.loop_start()
        began = time.perf_counter()
        for number, message in enumerate(messages, 1):
            sent = client.publish("rows", message, qos=1)
            if number % 500 == 0:
                sent.wait_for_publish(60)
        api.committed("m", MESSAGES)
        seconds = time.perf_counter() - began
        client.disconnect()
        client.loop_stop()
    return MESSAGES / seconds


def latencies(folder: Path) -> tuple[float, float]:
    """The 99th percentiles for single rows at 100 a second, of which every tenth is a fault that raises an episode."""
    rows, sent, waits = plant(SINGLES, 1), {}, []
    rows[9::10, 7] += 10
    with service(folder) as api:
        settings = {"monitor": True, "baseline_rows": 5000, "on_delay": 1, "off_delay": 1}
        api.call("PUT", "/models/m", json.dumps(settings).encode())
        api.call("POST", "/models/m/rows", as_json(plant(5000)))
        api.committed("m", 5000)
        events = http.client.HTTPConnection("127.0.0.1", api.port, timeout=120)
        events.request("GET", "/models/m/events")
        stream = events.getresponse()

        def listen() -> dict[int, float]:
            told = ((json.loads(line[6:]), time.perf_counter()) for line in stream if line.startswith(b"data: "))
            return {event["first"]: moment for event, moment in told if event["event"] == "alarm"}

        with ThreadPoolExecutor(1) as pool:
            heard = pool.submit(listen)
            for number, row in enumerate(rows, 5001):
                body, sent[number] = as_json(row[None]), time.perf_counter()
                api.call("POST", "/models/m/rows", body)
                waits.append(time.perf_counter() - sent[number])
                time.sleep(max(0.01 - waits[-1], 0))
            api.committed("m", 5000 + SINGLES)
            api.call("DELETE", "/models/m")  # which ends the stream
            delays = [moment - sent[number] for number, moment in heard.result().items()]
    return float(np.percentile(waits, 99)), float(np.percentile(delays, 99))


def long_run(folder: Path) -> tuple[float, np.ndarray]:
    """The rate, and the peaks of memory and of disk in each quarter of the run."""
    body, rows, peaks = as_npy(plant(10_000)), 0, np.zeros((4, 2))

    def on_disk() -> int:
        size = 0
        for place, _, names in os.walk(folder / "models"):
            for name in names:
                with suppress(FileNotFoundError):  # a generation was pruned
                    size += Path(place, name).stat().st_size
        return size

    with service(folder) as api:
        api.call("PUT", "/models/m")
        began = time.perf_counter()
        while (elapsed := time.perf_counter() - began) < LONG_RUN:
            time.sleep(max(rows / STEADY_RATE - elapsed, 0))
            rows += api.call("POST", "/models/m/rows", body)["rows"]
            quarter = int(4 * elapsed / LONG_RUN)
            peaks[quarter] = np.maximum(peaks[quarter], [api.process.memory_info().rss, on_disk()])
        api.committed("m", rows)
    return rows / LONG_RUN, peaks


def run(folder: Path, report: Report) -> None:
    rates = {
        ".npy, 10,000 rows a batch": (batch_rate(folder, as_npy, 10_000), 200_000),
        "Arrow, 10,000 rows a batch": (batch_rate(folder, as_arrow, 10_000), 200_000),
        "JSON, 1,000 rows a batch": (batch_rate(folder, as_json, 1000), 20_000),
        "MQTT, a row a message": (mqtt_rate(folder), 2000),
    }
    for name, (rate, target) in rates.items():
        report.at_least(f"service, {name}, rows/s", rate, target)
    lines = [[name, f"{rate:,.0f}"] for name, (rate, _) in rates.items()]
    report.table(f"The service on {WIDTH} columns, from the first row to the last commit", ["", "rows a second"], lines)
    acknowledged, alarmed = latencies(folder)
    report.at_most("service, a single row's acknowledgement, 99th percentile, ms", 1000 * acknowledged, 20)
    report.at_most("service, its alarm, 99th percentile, s", alarmed, 1)
    rate, peaks = long_run(folder)
    lines = [[str(quarter), *(f"{size / 1e6:,.0f} MB" for size in sizes)] for quarter, sizes in enumerate(peaks, 1)]
    report.table(
        f"The service over {LONG_RUN:g} s at {rate:,.0f} rows/s", ["quarter", "peak memory", "peak disk"], lines
    )
    for name, growth in zip(("memory", "disk"), peaks[2:].max(axis=0) / peaks[:2].max(axis=0), strict=True):
        report.at_most(f"service, peak {name} in the second half over that in the first", growth, 1.15)
