"""A sender for MQTT 5, with paho-mqtt. Payloads are bytes or text.

    Forwarder(buffer, mqtt_sender("broker.example.com", 1883, "sensors/kitchen"))

`publish` only queues a message, so the sender waits until the broker has acknowledged each one.
"""

import time
from collections.abc import Callable

from paho.mqtt.client import Client, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from spillq import Batch, DeliveryError, Unauthorized, Unavailable


def mqtt_sender(host: str, port: int, topic: str, timeout: float = 10) -> Callable[[Batch], None]:
    def send(batch: Batch) -> None:
        # A client that outlived the batch would keep its messages, and send them again beside our retry.
        client = Client(CallbackAPIVersion.VERSION2, protocol=MQTTv5)  # set up TLS and credentials here
        greeting: list[ReasonCode] = []
        answers: dict[int, ReasonCode] = {}
        client.on_connect = lambda _client, _data, _flags, reason, _properties: greeting.append(reason)
        client.on_publish = lambda _client, _data, mid, reason, _properties: answers.update({mid: reason})
        client.connect_timeout, deadline = timeout, time.monotonic() + timeout

        def run_until(is_done: Callable[[], object]) -> None:
            while not is_done():
                if client.loop(0.1) and not is_done():
                    raise ConnectionResetError("the broker closed the connection")
                if time.monotonic() > deadline:
                    raise TimeoutError("the broker did not answer in time")

        client.connect(host, port)
        sent = {}
        try:
            run_until(lambda: greeting)
            if greeting[0].is_failure:
                is_about_us = greeting[0].getName() in ("Not authorized", "Bad user name or password")
                raise (Unauthorized if is_about_us else Unavailable)(greeting[0])
            sent = {client.publish(topic, entry.payload, qos=1).mid: entry for entry in batch.entries}
            run_until(lambda: len(answers) == len(sent))
        finally:
            client.disconnect()
            batch.ack(entries=[sent[mid] for mid, reason in answers.items() if not reason.is_failure])
        for reason in answers.values():
            if reason.is_failure:
                raise DeliveryError(f"the broker answered: {reason}")

    return send
