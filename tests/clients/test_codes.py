"""gRPC, MQTT, Kafka and SQL, whose clients report with codes of their own."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import psycopg
import pytest
from confluent_kafka import KafkaError, Producer
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode

from spillq.testing import let_time_pass
from tests.clients import programs
from tests.clients.support import closed_port, judged, verdict_for
from tests.support import eventually

GRPC = {
    "OK": "Delivered",
    "UNAVAILABLE": "Unavailable",
    "RESOURCE_EXHAUSTED": "Unavailable",
    "INTERNAL": "Interrupted",
    "UNIMPLEMENTED": "Interrupted",
    "DEADLINE_EXCEEDED": "TimedOut",
    "UNAUTHENTICATED": "Unauthorized",
    "INVALID_ARGUMENT": "Rejected",
}


@pytest.fixture
def grpc_address():
    """A server that answers with the status that it is sent."""

    def answer(request, context):
        if request == b"wait":
            ending.wait()
        elif request != b"OK":
            context.abort(grpc.StatusCode[request.decode()], "as you asked")
        return b""

    ending = threading.Event()
    handler = grpc.method_handlers_generic_handler("t", {"Say": grpc.unary_unary_rpc_method_handler(answer)})
    server = grpc.server(ThreadPoolExecutor(2), [handler], options=[("grpc.max_receive_message_length", 99)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    ending.set()
    server.stop(0).wait()


def test_grpc_statuses_raised_or_returned(grpc_address):
    async def say_from_a_loop(name):
        async with grpc.aio.insecure_channel(grpc_address) as channel:
            return await channel.unary_unary("/t/Say")(name.encode())

    with grpc.insecure_channel(grpc_address) as channel:
        say = channel.unary_unary("/t/Say")
        for call in (
            lambda name: say(name.encode()),
            lambda name: say.with_call(name.encode()),
            lambda name: asyncio.run(say_from_a_loop(name)),
            lambda name: grpc.StatusCode[name],
        ):
            assert {name: judged(call, name) for name in GRPC} == GRPC
        assert judged(say, b"x" * 100) == "BatchTooLarge"
        assert judged(say.future, b"wait") == "Unavailable"
        assert (
            verdict_for([b"INVALID_ARGUMENT"], lambda it: say(*it.payloads)).error.problem == "as you asked"
        )


def test_grpc_with_no_server():
    with closed_port() as port, grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        assert judged(channel.unary_unary("/t/Say"), b"") == "Unavailable"


def test_mqtt_with_no_broker():
    message = Client(CallbackAPIVersion.VERSION2).publish("topic", b"1", qos=1)
    assert message.rc is MQTTErrorCode.MQTT_ERR_NO_CONN
    for call in lambda: message, lambda: [message], lambda: message.rc, message.wait_for_publish:
        assert judged(call) == "Unavailable"


def test_an_mqtt_message_is_delivered_once_the_broker_has_said_so(tmp_path):
    with programs.mosquitto(tmp_path, "allow_anonymous true") as broker:
        client = Client(CallbackAPIVersion.VERSION2)
        client.connect("127.0.0.1", broker.port)
        message = client.publish("topic", b"1", qos=1)
        assert judged(lambda: message) == "Unavailable"
        eventually(lambda: not client.loop(0.01) and message.is_published())
        assert judged(lambda: message) == judged(lambda: message.rc) == "Delivered"
        client.disconnect()


def test_kafka_with_no_broker():
    reports = []
    with closed_port() as port:
        config = {"bootstrap.servers": f"127.0.0.1:{port}", "message.timeout.ms": 10, "linger.ms": 0}
        producer = Producer(config, log_level=0)
        assert judged(lambda: producer.list_topics(timeout=0.05)) == "Unavailable"
        assert judged(producer.produce, "topic", b"x" * 2_000_000) == "BatchTooLarge"
        producer.produce("topic", b"1", on_delivery=lambda *report: reports.extend(report))
        assert producer.flush(30) == 0  # as if all were well
    assert [judged(lambda it: it, report) for report in reports] == ["TimedOut", "TimedOut"]
    assert judged(KafkaError, KafkaError.TOPIC_AUTHORIZATION_FAILED) == "Unauthorized"


def test_postgresql_with_no_server():
    with closed_port() as port:
        assert judged(psycopg.connect, f"host=127.0.0.1 port={port}") == "Unavailable"


def test_a_locked_sqlite_file_is_an_outage(tmp_path):
    with (
        closing(sqlite3.connect(tmp_path / "db")) as one,
        closing(sqlite3.connect(tmp_path / "db", timeout=0)) as other,
    ):
        one.execute("begin exclusive")
        assert judged(other.execute, "create table t (value)") == "Unavailable"


def test_a_row_that_breaks_a_constraint_holds_up_no_other(buffer, forward, caplog):
    def insert(batch):
        with database:
            return database.executemany("insert into t values (?)", [(value,) for value in batch.payloads])

    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:
        database.execute("create table t (value check (value != 123))")
        buffer.push_many(range(500))
        let_time_pass(forward(buffer, insert), "2m")
        assert database.execute("select count(distinct value), count(*) from t").fetchone() == (499, 499)
    (letter,) = buffer.dead_letters
    assert (letter.payload, letter.problem) == (123, "CHECK constraint failed: value != 123")
    assert "does not know" not in caplog.text
