"""Each example sender, through an outage and a restart. What counts is what the receiver holds."""

import json
import re
import runpy
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg
import pytest
import requests
import sentry_sdk
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition
from influxdb_client import InfluxDBClient
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion
from sentry_sdk.envelope import Envelope

from spillq import Forwarder, RetryBuffer
from tests.clients import programs
from tests.clients.support import as_json, aws_client, judged, name_of, verdict_for
from tests.support import assert_balanced, eventually

DOCS = Path(__file__).parents[2] / "docs"
QUICK = {"backoff_base": 0.01, "backoff_max": 0.05, "linger": 0}
ALL = list(range(300))


def example(name, member=None):
    return runpy.run_path(str(DOCS / "examples" / f"{name}.py"))[member or name]


def live_through_trouble(directory, receiver, new_sender, payload, *, bad=()):
    """Deliver a third, push a third in an outage, restart, and push the rest. Return the dead letters."""

    @contextmanager
    def running():
        with (
            RetryBuffer(directory / "buffer") as buffer,
            Forwarder(buffer, new_sender(), **QUICK) as forwarder,
        ):
            yield buffer, forwarder
            assert_balanced(buffer)

    with running() as (buffer, forwarder):
        buffer.push_many(map(payload, ALL[:100]))
        assert forwarder.drain(30)
        receiver.stop()
        failed = forwarder.status().failed_sends
        buffer.push_many(map(payload, ALL[100:200]))
        eventually(lambda: forwarder.status().failed_sends > failed)
        assert forwarder.status().delivered_entries == 100
    with running() as (buffer, forwarder):
        buffer.push_many([*map(payload, ALL[200:250]), *bad, *map(payload, ALL[250:])])
        eventually(lambda: forwarder.status().failed_sends)
        assert (buffer.stats().recovered, forwarder.status().delivered_entries) == (100, 0)
        receiver.start()
        assert forwarder.drain(60)
        assert forwarder.status().delivered_entries == 200
        return list(buffer.dead_letters)


class Mock:
    """Answers as a service does, or with 503 while it is stopped."""

    def __init__(self, server, answer):
        self._server, self._answer = server, answer
        self.start()

    def start(self):
        self._server.answer = self._answer

    def stop(self):
        self._server.answer = lambda request: 503


def test_mqtt(tmp_path):
    def listen(until):
        subscriber.connect("127.0.0.1", broker.port)
        subscriber.subscribe("numbers", qos=1)
        eventually(lambda: not subscriber.loop(0.01) and until())
        subscriber.disconnect()

    got, subscribed = [], []
    subscriber = Client(CallbackAPIVersion.VERSION2, "counter", clean_session=False)
    subscriber.on_subscribe = lambda *_: subscribed.append(True)
    subscriber.on_message = lambda _client, _data, message: got.append(message.payload)
    with programs.mosquitto(tmp_path, "allow_anonymous true") as broker:
        listen(lambda: subscribed)  # from now on the broker keeps the messages for it

        def new_sender():
            return example("mqtt_sender")("127.0.0.1", broker.port, "numbers")

        assert live_through_trouble(tmp_path, broker, new_sender, str) == []
        listen(lambda: b"299" in got)
    assert list(map(int, got)) == ALL


@pytest.mark.parametrize(("anonymous", "kind"), [("false", "Unauthorized"), ("true", "DeliveryError")])
def test_mqtt_refusals_are_not_acked(tmp_path, anonymous, kind):
    (tmp_path / "acl").write_text("topic read numbers\n")
    with programs.mosquitto(tmp_path, f"allow_anonymous {anonymous}", f"acl_file {tmp_path}/acl") as broker:
        verdict = verdict_for(["1"], example("mqtt_sender")("127.0.0.1", broker.port, "numbers"))
    assert name_of(verdict) == kind
    assert "Not authorized" in verdict.text


def consume(address):
    config = {"bootstrap.servers": address, "group.id": "counter", "enable.auto.commit": False}
    with closing(Consumer({**config, "enable.partition.eof": True, "fetch.wait.max.ms": 10})) as consumer:
        unread = set(consumer.list_topics("events", timeout=30).topics["events"].partitions)
        consumer.assign([TopicPartition("events", number, OFFSET_BEGINNING) for number in unread])
        while unread:
            message = consumer.poll(30)
            if message.error():
                assert message.error().code() == KafkaError._PARTITION_EOF
                unread.discard(message.partition())
            else:
                yield dict(message.headers())["id"], int(message.value())


def test_kafka(tmp_path):
    with programs.Kafka() as cluster:

        def new_sender():
            config = {"bootstrap.servers": cluster.address, "message.max.bytes": 100_000}
            return example("kafka_sender")(config, "events", timeout=1)

        dead = live_through_trouble(tmp_path, cluster, new_sender, str, bad=["9" * 200_000])
        # A request that timed out is still read when the broker thaws, so repeats go by their ids.
        assert sorted(dict(consume(cluster.address)).values()) == ALL
    assert [len(letter.payload) for letter in dead] == [200_000]


def test_influxdb(tmp_path):
    def query(text):
        return requests.post(f"{url}/query", {"db": "metrics", "q": text}, timeout=30).json()

    with programs.influxdb(tmp_path) as server:
        url = f"http://127.0.0.1:{server.port}"
        query("create database metrics")

        def new_sender():
            # Debian's InfluxDB has only /write, so the client's own path has to end up in the query.
            client = InfluxDBClient(f"{url}/write?db=metrics&path=", token="made-up", org="none")
            return example("influxdb_sender")(client, "metrics")

        line, bad = "m value={0}i {0}".format, 'm value="text" 1000'
        dead = live_through_trouble(tmp_path, server, new_sender, line, bad=[bad])
        rows = query("select value from m")["results"][0]["series"][0]["values"]
    assert [value for _, value in rows] == ALL
    assert [(letter.payload, letter.status) for letter in dead] == [(bad, 400)]
    assert "field type conflict" in dead[0].problem["error"]


@pytest.mark.parametrize("stale", [0, 1])
def test_cloudwatch_logs(tmp_path, server, stale):
    def answer(request):
        body = json.loads(request.body)
        if request.headers["x-amz-target"].endswith("CreateLogStream"):
            streams[body["logStreamName"]] = []
            return as_json({})
        if body["logStreamName"] not in streams:
            return as_json({"__type": "ResourceNotFoundException"}, 400)
        times = [event["timestamp"] for event in body["logEvents"]]
        if times != sorted(times):
            return as_json({"__type": "InvalidParameterException"}, 400)
        old = sum(time < 1000 for time in times)
        streams[body["logStreamName"]] += [int(event["message"]) for event in body["logEvents"][old:]]
        return as_json({"rejectedLogEventsInfo": {"tooOldLogEventEndIndex": old}} if old else {})

    def new_sender():
        return example("cloudwatch_sender")(client, "group", "stream")

    def event(number):
        return {"timestamp": 1000 + (number ^ 1), "message": str(number)}

    streams, client, bad = {}, aws_client("logs", server.url), [{"timestamp": 1, "message": "old"}] * stale
    dead = live_through_trouble(tmp_path, Mock(server, answer), new_sender, event, bad=bad)
    assert sorted(streams["stream"]) == ALL
    assert [letter.payload for letter in dead] == bad
    assert all(letter.problem == {"tooOldLogEventEndIndex": 1} for letter in dead)


@pytest.fixture(scope="module")
def database():
    with programs.postgresql() as program:
        yield program


def execute(database, statement):
    with psycopg.connect(database.conninfo, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else cursor


def test_postgresql(tmp_path, database):
    def new_sender():
        return example("postgresql_sender")(database.conninfo)

    execute(database, "create table events (id text primary key, body jsonb check (body::int >= 0))")
    (letter,) = live_through_trouble(tmp_path, database, new_sender, int, bad=[-77])
    assert execute(database, "select body from events order by body") == [(number,) for number in ALL]
    assert (letter.payload, letter.status, letter.reason) == (-77, "23514", "CheckViolation 23514")
    assert "violates check constraint" in letter.problem


def test_the_errors_of_postgresql(database):
    expected = {
        "set application_name = 'fine'": "Delivered",
        "select 'x'::int": "Rejected",
        "set statement_timeout = 1; select pg_sleep(20)": "TimedOut",
        "select pg_terminate_backend(pg_backend_pid())": "Interrupted",
        "insert into missing values (1)": "Unavailable",
        "set transaction read only; create table new ()": "Unavailable",
        "set role pg_monitor; select * from pg_authid": "Unauthorized",
        "nonsense": "DeliveryError",
    }
    assert {statement: judged(execute, database, statement) for statement in expected} == expected


def test_sentry(tmp_path, server):
    def answer(request):
        assert (request.path, "sentry_key=key" in request.headers["x-sentry-auth"]) == (
            "/api/7/envelope/",
            True,
        )
        got.append(int(Envelope.deserialize(request.body).get_event()["message"]))
        return as_json({})

    @contextmanager
    def running(numbers):
        transport = example("sentry_transport", "BufferedTransport")(dsn, tmp_path / "buffer", **QUICK)
        client = sentry_sdk.Client(dsn, transport=transport, default_integrations=False, release="1")
        capture(client, numbers)
        yield client, transport.forwarder
        client.close(timeout=0)

    def capture(client, numbers):
        for number in numbers:
            client.capture_event({"message": str(number)})

    got, dsn, sentry = [], server.url.replace("//", "//key@") + "/7", Mock(server, answer)
    with running(range(10)) as (client, forwarder):
        client.flush(30)
        sentry.stop()
        capture(client, range(10, 20))
        eventually(lambda: forwarder.status().failed_sends)
    with running(range(20, 30)) as (client, forwarder):
        eventually(lambda: forwarder.status().failed_sends)
        assert got == list(range(10))
        sentry.start()
        client.flush(30)
    assert sorted(got) == list(range(30))


def test_the_examples_on_the_page_run(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / "senders.md").read_text(), re.DOTALL)
    assert examples
    for code in examples:
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=60)
