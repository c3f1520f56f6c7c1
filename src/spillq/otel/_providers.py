"""What the SDK leaves undone: a flush does not reach its exporters, and SIGTERM does not reach its queues."""

import gc
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial, wraps
from typing import Any

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from spillq._platform import sigterm
from spillq._platform.threads import start_thread_or_greenlet
from spillq.otel._logs_sdk import log_export, logs

_PROVIDERS: dict[str, Any] = {"traces": TracerProvider, "metrics": MeterProvider, "logs": logs.LoggerProvider}
# A provider flushes its processors in turn, so they are also flushed by themselves: one may hang.
_QUEUES = TracerProvider, BatchSpanProcessor, logs.LoggerProvider, log_export.BatchLogRecordProcessor
_PATIENCE = 3.0  # seconds for which they may hold up a stop
_LOOK = 0.005

sigterm.let_finish("opentelemetry.sdk.", "spillq.otel.")


@cache
def extend_flush(signal: str, finish: Callable[[str, float, float], bool]) -> None:
    """Have a provider's `force_flush` end with `finish(signal, began, deadline)`, and heed its result."""
    kind = _PROVIDERS[signal]
    own = kind.force_flush

    @wraps(own)
    def force_flush(self: Any, *arguments: Any, **named: Any) -> bool:
        began = time.monotonic()
        is_flushed = own(self, *arguments, **named)
        millis = arguments[0] if arguments else named.get("timeout_millis", 30_000)
        return finish(signal, began, began + millis / 1000) and is_flushed

    kind.force_flush = force_flush


@cache
def flush_for_sigterm(opened_by_parent: bool) -> None:
    """Have the SDK export all that it holds, as its exit hooks would."""
    gc.unfreeze()
    # A pool's worker has its parent's counts, and would not have exported them at an ordinary exit either.
    readers = () if opened_by_parent and _is_multiprocessing_child() else (PeriodicExportingMetricReader,)
    work = [
        it.collect if isinstance(it, readers) else it.force_flush for it in _instances(*_QUEUES, *readers)
    ]
    busy, deadline = dict.fromkeys(range(len(work))), time.monotonic() + _PATIENCE

    def run(number: int) -> None:
        with suppress(Exception):  # the stop goes on
            work[number]()
        del busy[number]

    with suppress(RuntimeError):  # out of threads
        for number in range(len(work)):
            start_thread_or_greenlet("spillq-flush", partial(run, number))
    while busy and time.monotonic() < deadline:
        time.sleep(_LOOK)


def _instances(*kinds: type) -> list[Any]:
    """Nothing lists them, and an exporter is never told whom it serves. But each refers to its class."""
    family = {member for kind in kinds for member in _family(kind)}
    return [it for it in gc.get_referrers(*family) if type(it) in family]


def _family(kind: type[object]) -> Iterator[type]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


def _is_multiprocessing_child() -> bool:
    module = sys.modules.get("multiprocessing")
    return bool(module and module.parent_process())
