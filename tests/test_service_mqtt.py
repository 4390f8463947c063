"""The service behind a real Mosquitto."""

import json
import subprocess
from itertools import islice
from pathlib import Path

from streampca.service.plant import SENSORS, readings
from tests.helpers import assert_model_of, frame
from tests.serving import Broker, Service, eventually, program


def route(topic, model, **paths):
    more = "".join(f"{key} = '{path}'\n" for key, path in paths.items())
    return f"[[mqtt.routes]]\ntopic = '{topic}'\nmodel = '{model}'\n{more}"


def subscribed(service, count=1):
    eventually(lambda: service.log.read_text().count("subscribed") >= count)


def test_each_message_counts_once_through_an_outage_and_kills():
    rows = frame(21_000)
    messages = [("rows", json.dumps({"id": number, **row})) for number, row in enumerate(rows.to_dict("records"))]
    with Broker() as broker, Service(f"[mqtt]\nport = {broker.port}\n{route('rows', 'm')}") as service:
        subscribed(service)
        broker.publish(messages[:500])
        service.kill()
        broker.publish(messages[500:20_500])
        assert broker.stop() == 0
        broker.start()
        for received in (2000, 8000):
            service.start()
            eventually(lambda received=received: service.get("/models/m")["received"] > received)
            service.kill()
        service.start()
        service.settled("m", received=20_500)
        broker.stop()
        broker.start()
        broker.publish(messages[20_000:])  # the publisher repeats some too
        assert_model_of(service.settled("m", received=21_000, set_aside=0), rows)


def test_sensors_topics_bad_messages_and_episodes_over_tls():
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem -out ca.pem -days 2"
    names = ["-subj", "/CN=broker", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([program("openssl"), *request.split(), *names], check=True, capture_output=True)
    subprocess.run([program("mosquitto_passwd"), "-b", "-c", "passwords", "plant", "s3cret"], check=True)
    here = Path.cwd()

    def log_in(client):
        client.tls_set("ca.pem")
        client.username_pw_set("plant", "s3cret")

    values = frame(50, 3)
    messages = [
        (f"site/{tag}/pv", json.dumps({"data": {"v": values[tag][row]}, "at": 1_700_000_000_000 + 1000 * row}))
        for row in values.index
        for tag in values
    ]
    bad = [
        ("site/s0/pv", b"\xff{"),
        ("site/s0/pv", '{"data": {"v": "high"}, "at": 1700000020}'),
        ("site/s0/pv", '{"data": {"v": 1}}'),
        ("site/s0/pv", '{"data": {"v": 1}, "at": "2200-01-01"}'),
        ("site/stranger/pv", '{"data": {"v": 1}, "at": 1700000020}'),
    ]
    late = ("site/s1/pv", '{"data": {"v": 1}, "at": 1700000001}')
    pump = [("pump", json.dumps(row)) for row in islice(readings(normal=1100, fault=30), 1200)]
    with Broker(f"certfile {here}/ca.pem\nkeyfile {here}/key.pem\npassword_file {here}/passwords") as broker:
        config = (
            "[models.site]\ncolumns = ['s0', 's1', 's2']\nevery = '1s'\n"
            "[models.pump]\nmonitor = true\nbaseline_rows = 1000\non_delay = 6\n"
            f"[mqtt]\nport = {broker.port}\nusername = 'plant'\ntls = {{ ca = 'ca.pem' }}\n"
            + route("site/+/pv", "site", value="data.v", time="at")
            + route("pump", "pump")
        )
        with Service(config, STREAMPCA_MQTT_PASSWORD="s3cret") as service, broker.client(log_in) as listener:
            heard = []
            listener.on_message = lambda _client, _data, message: heard.append(json.loads(message.payload))
            listener.subscribe("streampca/events/pump", 1)
            subscribed(service, 2)
            broker.publish([*messages[:70], *bad, late, *messages[60:], ("pump", "[1]"), *pump], log_in)
            assert_model_of(service.settled("site", received=151, late=1, set_aside=5), values)
            kept = service.get("/models/site/set-aside")["set_aside"]
            assert {each["topic"] for each in kept} == {topic for topic, _ in bad}
            eventually(lambda: len(heard) >= 3)
            assert [each["event"] for each in heard] == ["baseline", "alarm", "cleared"]
            assert heard[1]["causes"] == ["bearing_temperature"]
            assert service.settled("pump", set_aside=1, received=1200)["columns"][:8] == list(SENSORS)
            assert service.http.delete("/models/pump").status_code == 409
            assert "s3cret" not in service.log.read_text()
