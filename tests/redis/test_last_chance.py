"""Closing a forwarder while the server is down: what it does not deliver is lost."""

from spillq import Forwarder, Unavailable
from spillq.testing import FakeClock
from tests.redis.support import numbered
from tests.support import eventually


def test_close_tries_once_more_during_a_back_off(server, host):
    buffer, tries = host(server.url), []
    server.kill()

    def send(batch):
        tries.append(batch.payloads)
        if len(tries) == 1:
            raise Unavailable

    forwarder = Forwarder(buffer, send, backoff_base="1h", backoff_max="1h")
    buffer.push(b"last")
    eventually(lambda: forwarder.status().failed_sends and buffer.stats().store_error)
    forwarder.close(10)
    assert tries == [[b"last"], [b"last"]]
    assert not buffer.close()


def test_close_delivers_memory_after_a_failed_read(server, host):
    producer, sent = host(server.url), []
    for start in range(0, 3200, 400):
        producer.push_many(numbered(start, start + 400, 1000))
        producer.flush()
    buffer = host(server.url, max_memory_bytes="1MiB", clock=FakeClock())
    buffer.lease(1).release()
    server.kill()
    forwarder = Forwarder(buffer, lambda batch: sent.extend(batch.payloads))
    eventually(lambda: forwarder._dispatcher._picker.read_at > 0)
    buffer.push(b"last")
    forwarder.close(10)
    assert b"last" in sent
