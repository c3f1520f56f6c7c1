"""One signal's way from the program to the receiver, and the deadlines of flushing and closing it."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from spillq import BufferFull, Forwarder, SpillqError
from spillq._buffer import overview_of
from spillq._platform import lifecycle, sigterm
from spillq._platform.threads import Overdue, within
from spillq.otel import _providers
from spillq.otel._draining import Drain, LastDrain
from spillq.otel._handover import Handover
from spillq.otel._sender import OtlpSender

_LEAST_FOR_HANDOVER = 2.0  # seconds, however short a shutdown's deadline: the queue is lost otherwise
_LOOK = 0.25  # seconds between a blocked push's looks at whether the program is stopping
_DELIVERY_SHARE = 0.8  # of a deadline; the rest is for the disk
_DEFAULT_MILLIS, _MOST_MILLIS = 30_000, 86_400_000


class Flush(NamedTuple):
    began: float
    is_delivered: bool = False
    is_safe: bool = False  # delivered or durable


_open: dict[Pipeline, None] = {}


class Pipeline:
    def __init__(self, sender: OtlpSender, forwarder: Forwarder[bytes], most_items: int | None) -> None:
        self.sender = sender
        self.forwarder = forwarder
        self.buffer = self.forwarder.buffer
        limits = self.buffer.settings
        self._most_bytes = min(sender.most_bytes, limits.max_memory_bytes // 2, limits.max_disk_bytes // 4)
        self._most_items = most_items
        self._has_disk = overview_of(self.buffer).store is not None
        self._handovers: list[Handover] = []
        self._last_flush, self._losses = Flush(-math.inf), (0, 0)
        self._last_drain: Drain | None = None
        self._pid, self._closed = os.getpid(), False
        # In the forwarder's place: at exit, three signals must not each wait long for a silent receiver.
        lifecycle.unregister(self.forwarder)
        lifecycle.register(self)
        _open[self] = None
        _providers.extend_flush(sender.signal.name, _finish_providers_flush)

    def open_handover(self, export: Callable[[list[Any]], object]) -> Handover:
        drop = partial(self.sender.note_refusal, "processor")
        self._handovers.append(handover := Handover(export, drop, self.buffer.settings.sync_interval))
        return handover

    def store(self, request: Any) -> bool:
        """Push a request. False if some of it was lost, which is then counted."""
        pieces = self.sender.signal.pieces(request, self._most_bytes, self._most_items)
        return all([self._push(data, count) for data, count in pieces])  # noqa: C419 - each has to be pushed

    def _push(self, data: bytes, count: int) -> bool:
        settings, wait = self.buffer.settings, None
        if settings.when_full == "block":
            # In steps, since a stop could not end one long wait, and would leave these items uncounted.
            deadline, wait = time.monotonic() + settings.block_timeout, 0
            while (left := deadline - time.monotonic()) > 0 and not self._is_stopping():
                try:
                    return bool(self.buffer.push(data, events=count, wait=min(left, _LOOK)).id)
                except BufferFull:
                    continue
                except SpillqError:  # `offer` keeps it in memory, or counts it
                    break
        try:
            return bool(self.buffer.offer(data, events=count, wait=wait).id)
        except SpillqError:  # writing through, to a disk that fails: the entry is still in memory
            return False

    def _is_stopping(self) -> bool:
        # The SDK's exit hooks may come before ours, but only daemon threads are left by then.
        is_over = all(thread.daemon or not thread.is_alive() for thread in threading.enumerate())
        return self._closed or lifecycle.is_exiting() or is_over

    def after_fork(self) -> None:
        self._losses = 0, 0
        for handover in self._handovers:
            handover.after_fork()
        self.sender.after_fork()
        self.forwarder.after_fork()
        sigterm.watch()  # with metrics alone, the buffer may not be called for a minute

    def begin_stopping(self) -> None:
        if lifecycle.is_terminating():
            _providers.flush_for_sigterm(all(it._pid != os.getpid() for it in list(_open)))
        self._hand_over_for_good(time.monotonic() + self.buffer.settings.store_timeout)
        self._last_drain = self._begin_last_drain(math.inf)

    def at_exit(self) -> None:
        if self._last_drain:
            self._last_drain.wait()
        self.sender.report_refusals()
        if lifecycle.is_terminating():  # a send that began after the stop would be repeated
            self.forwarder.close(0)

    def flush(self, millis: float | None) -> Flush:
        """Try to deliver everything, and make the rest durable."""
        began, seconds = time.monotonic(), _seconds(millis)
        flush = Flush(began)
        if not self._closed and self._hand_over(began + seconds) and not lifecycle.is_terminating():
            is_drained = Drain(self.forwarder, self.sender, seconds * _DELIVERY_SHARE).wait()
            dropped, dead = self._take_losses()
            is_delivered = is_drained and not dead
            is_safe = is_delivered or (self._has_disk and _finish_by(began + seconds, self.buffer.sync))
            flush = Flush(began, is_delivered and not dropped, is_safe and not dropped)
        self._last_flush = flush
        return flush

    def _take_losses(self) -> tuple[int, int]:
        """The drops and the dead letters since the last flush."""
        dropped = self.buffer.stats().dropped_entries + self.sender.refused_events["processor"]
        before, self._losses = self._losses, (dropped, self.forwarder.status().dead_lettered)
        return self._losses[0] - before[0], self._losses[1] - before[1]

    def close(self, millis: float | None) -> None:
        if self._closed:
            return
        self._closed, began, seconds = True, time.monotonic(), _seconds(millis)
        self._hand_over_for_good(began + max(seconds, _LEAST_FOR_HANDOVER))
        lifecycle.unregister(self)
        del _open[self]
        if drain := self._begin_last_drain(seconds * _DELIVERY_SHARE):
            drain.wait()
        self.sender.report_refusals()
        self.forwarder.close(0)
        _finish_by(began + seconds, self.buffer.close)  # the buffer's exit hook finishes what is left
        self.sender.transport.close()

    def _hand_over(self, deadline: float) -> bool:
        return all(_finish_by(deadline, handover.drain) for handover in self._handovers if handover.is_used)

    def _hand_over_for_good(self, deadline: float) -> None:
        for handover in self._handovers:
            handover.stop()
        if not self._hand_over(deadline):
            for handover in self._handovers:
                handover.give_up()

    def _begin_last_drain(self, most_seconds: float) -> Drain | None:
        stats, is_child = self.buffer.stats(), self._pid != os.getpid()
        if is_child and not (stats.pushed or stats.recovered):  # most forked children export nothing
            return None
        seconds = min(self.forwarder.settings.close_timeout, most_seconds)
        has_disk = self._has_disk and not stats.store_error
        return LastDrain(self.forwarder, self.sender, seconds, has_disk=has_disk, is_child=is_child)


def _finish_providers_flush(signal: str, began: float, deadline: float) -> bool:
    """Flush the exporters that the SDK's processors have not. Ours answer to their own provider."""
    is_safe = True
    for pipeline in [it for it in list(_open) if it.sender.signal.name == signal and not it._handovers]:
        if (flush := pipeline._last_flush).began < began:
            flush = pipeline.flush(1000 * (deadline - time.monotonic()))
        is_safe &= flush.is_safe
    return is_safe


def _seconds(millis: float | None) -> float:
    # In this order, the NaN that the SDK makes of an endless time-out becomes the most.
    return max(min(_MOST_MILLIS, _DEFAULT_MILLIS if millis is None else millis), 0) / 1000


def _finish_by(deadline: float, action: Callable[[], object]) -> bool:
    """Wait for work that needs the disk until the deadline, and no longer. True if it was done."""
    with suppress(SpillqError, Overdue):  # the buffer has logged it, and counted any loss
        within(max(deadline - time.monotonic(), 0), action)
        return True
    return False
