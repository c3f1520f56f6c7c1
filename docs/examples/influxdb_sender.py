"""A sender for InfluxDB, with influxdb-client. Payloads are lines of the line protocol.

    client = InfluxDBClient("https://influx.example.com", token=token, org="acme", timeout=10_000)
    Forwarder(buffer, influxdb_sender(client, "metrics"))

Give each line its timestamp. It then keeps its time through an outage, and a repeat only overwrites it.
"""

from collections.abc import Callable

from influxdb_client import InfluxDBClient
from influxdb_client.client.write_api import SYNCHRONOUS

from spillq import Batch


def influxdb_sender(client: InfluxDBClient, bucket: str) -> Callable[[Batch], None]:
    # The default write_api() queues in the background, and returns the same whether or not that works.
    writer = client.write_api(write_options=SYNCHRONOUS)

    def send(batch: Batch) -> None:
        writer.write(bucket, record=batch.payloads)

    return send
