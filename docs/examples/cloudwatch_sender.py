"""A sender for CloudWatch Logs, with boto3 or botocore. Payloads are {"timestamp": ms, "message": text}.

    config = botocore.config.Config(retries={"total_max_attempts": 1}, connect_timeout=5, read_timeout=10)
    send = cloudwatch_sender(boto3.client("logs", config=config), "/my/app", "host-1")
    Forwarder(buffer, send, batch_bytes="900KiB")

The answer names the events that were too old or too new. Returning it makes dead letters of just those.
"""

from collections.abc import Callable
from contextlib import suppress
from operator import itemgetter
from typing import Any

from spillq import Batch


def cloudwatch_sender(client: Any, group: str, stream: str) -> Callable[[Batch], object]:
    names = {"logGroupName": group, "logStreamName": stream}

    def send(batch: Batch) -> object:
        events = sorted(batch.payloads, key=itemgetter("timestamp"))  # or the request is refused
        try:
            return client.put_log_events(**names, logEvents=events)
        except client.exceptions.ResourceNotFoundException:
            with suppress(client.exceptions.ResourceAlreadyExistsException):
                client.create_log_stream(**names)
            return client.put_log_events(**names, logEvents=events)

    return send
