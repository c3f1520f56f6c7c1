"""A transport for sentry-sdk that keeps events through outages and restarts.

    sentry_sdk.init(dsn, transport=BufferedTransport(dsn, "/var/lib/myapp/sentry"))

The SDK's own transport drops an event that it cannot send at once.
"""

from os import PathLike
from typing import Any

import urllib3
from sentry_sdk.envelope import Envelope
from sentry_sdk.integrations.logging import ignore_logger
from sentry_sdk.transport import Transport

from spillq import Batch, Forwarder, RetryBuffer


class BufferedTransport(Transport):
    def __init__(self, dsn: str, directory: str | PathLike[str], **options: Any) -> None:
        super().__init__({"dsn": dsn})
        auth = self.parsed_dsn.to_auth("spillq-example/1")
        self._url = auth.get_api_url()
        self._headers = {"X-Sentry-Auth": auth.to_header(), "Content-Type": "application/x-sentry-envelope"}
        self._pool = urllib3.PoolManager(retries=False, timeout=10)
        ignore_logger("spillq")  # or a failure to send would make more to send
        self.buffer = RetryBuffer(directory)
        self.forwarder = Forwarder(self.buffer, self._send, batch_entries=1, **options)

    def capture_envelope(self, envelope: Envelope) -> None:
        self.buffer.push(envelope.serialize())

    def flush(self, timeout: float, callback: Any = None) -> None:
        self.forwarder.drain(timeout)

    def kill(self) -> None:
        self.forwarder.close(0)  # the SDK has just flushed
        self.buffer.close()

    def _send(self, batch: Batch[bytes]) -> urllib3.BaseHTTPResponse:
        (envelope,) = batch.payloads  # Sentry takes one in a request
        return self._pool.request("POST", self._url, body=envelope, headers=self._headers)
