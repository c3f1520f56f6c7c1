"""Forwarders that each break one promise. An oracle that passes one of them is blind to it."""

from spillq import Rejected, Unavailable
from spillq.aio import AsyncForwarder


def _with_send(change):
    def start(buffer, send, **options):
        return AsyncForwarder(buffer, lambda batch: change(send, batch), **options)

    return start


def _with_options(**changed):
    return lambda buffer, send, **options: AsyncForwarder(buffer, send, **options | changed)


def _status(outcome):
    return getattr(outcome, "status_code", None)


async def _acks_a_503(send, batch):
    outcome = await send(batch)
    return None if _status(outcome) == 503 else outcome


async def _sends_twice(send, batch):
    await send(batch)
    return await send(batch)


async def _believes_a_400(send, batch):
    outcome = await send(batch)
    return Rejected() if _status(outcome) == 400 else outcome


async def _never_searches(send, batch):
    outcome = await send(batch)
    return Unavailable() if _status(outcome) in (400, 403, 500) else outcome


async def _ignores_retry_after(send, batch):
    outcome = await send(batch)
    return Unavailable() if _status(outcome) == 429 else outcome


def _has_a_bug(buffer, send, **options):
    return AsyncForwarder(buffer, send, **options | {"random": lambda: None})


BROKEN = {
    "lost": _with_send(_acks_a_503),
    "repeated": _with_send(_sends_twice),
    "buried": _with_send(_believes_a_400),
    "stalled": _with_send(_never_searches),
    "too-soon": _with_send(_ignores_retry_after),
    "out-of-order": _with_options(order="memory_first"),
    "held-up": _with_options(partitions=False),
    "too-many": _with_options(backoff_max=1),
    "unexpected-error": _has_a_bug,
}
