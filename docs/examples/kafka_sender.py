"""A sender for Kafka, with confluent-kafka. Payloads are bytes or text.

    Forwarder(buffer, kafka_sender({"bootstrap.servers": "kafka.example.com:9092"}, "events"))

`flush` also returns 0 when every message has failed. Only the delivery reports say what arrived.
"""

from collections.abc import Callable
from functools import partial

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from spillq import Batch, Entry


def kafka_sender(config: dict[str, object], topic: str, timeout: float = 10) -> Callable[[Batch], object]:
    producer = Producer({"enable.idempotence": True, "message.timeout.ms": int(timeout * 1000), **config})

    def send(batch: Batch) -> list[KafkaError]:
        delivered, errors = [], []

        def report(entry: Entry, error: KafkaError | None, _message: Message) -> None:
            if error:
                errors.append(error)
            else:
                delivered.append(entry)

        try:
            for entry in batch.entries:
                headers = {"id": entry.id}  # for consumers that drop repeats
                producer.produce(topic, entry.payload, headers=headers, on_delivery=partial(report, entry))
        except KafkaException as error:  # such as a message that is too large
            errors.append(error.args[0])
        finally:
            producer.flush()  # each message has its report within message.timeout.ms
            batch.ack(entries=delivered)
        return errors

    return send
