"""One signal's way from the program to the receiver, and the deadlines of flushing and closing it."""

import math
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from spillq import ForwarderStatus, SpillqError
from spillq._buffer import overview_of
from spillq._delivery.forwarder import drain_unless
from spillq._platform import lifecycle, sigterm
from spillq._platform.threads import Overdue, within
from spillq._unheard import show_unheard_warnings
from spillq.otel import _providers
from spillq.otel._handover import Handover
from spillq.otel._opening import open_forwarder
from spillq.otel._sender import OtlpSender

_PATIENCE = 2.0  # seconds that a stop waits for a receiver that says nothing
# A failure is waited out while it is this young, as the stock exporters would: the disk may not outlive us.
_BLIP_SECONDS, _BLIP_TRIES = 3.0, 4
_DELIVERY_SHARE = 0.8  # of a deadline; the rest is for the disk
_DEFAULT_MILLIS = 30_000


class Flush(NamedTuple):
    began: float
    is_delivered: bool = False
    is_safe: bool = False  # delivered or durable


_open: dict["Pipeline", None] = {}


class Pipeline:
    def __init__(self, sender: OtlpSender, settings: Mapping[str, Any], most_items: int | None) -> None:
        show_unheard_warnings()
        self.sender = sender
        self.forwarder = open_forwarder(sender, settings)
        self.buffer = self.forwarder.buffer
        limits = self.buffer.settings
        self._most_bytes = min(sender.most_bytes, limits.max_memory_bytes // 2, limits.max_disk_bytes // 4)
        self._most_items = most_items
        self._has_disk = overview_of(self.buffer).store is not None
        self._handovers: list[Handover] = []
        self._last_flush, self._losses = Flush(-math.inf), (0, 0)
        self._last_delivery: Callable[[], object] = bool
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
        stored = True
        for data, count in self.sender.signal.pieces(request, self._most_bytes, self._most_items):
            try:
                stored &= bool(self.buffer.offer(data, events=count).id)
            except SpillqError:  # writing through, to a disk that fails: the entry is still in memory
                stored = False
        return stored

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
        deadline = time.monotonic() + self.forwarder.settings.close_timeout
        self._hand_over_for_good(time.monotonic() + self.buffer.settings.store_timeout)
        self._last_delivery = self._begin_delivery(deadline, is_last=True)

    def at_exit(self) -> None:
        self._last_delivery()
        if lifecycle.is_terminating():  # a send that began after the stop would be repeated
            self.forwarder.close(0)

    def flush(self, millis: float | None) -> Flush:
        """Try to deliver everything, and make the rest durable."""
        began, seconds = time.monotonic(), _seconds(millis)
        flush = Flush(began)
        if not self._closed and self._hand_over(began + seconds) and not lifecycle.is_terminating():
            is_drained = self._begin_delivery(began + seconds * _DELIVERY_SHARE, is_last=False)()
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
        self._hand_over_for_good(began + max(seconds, _PATIENCE))
        lifecycle.unregister(self)
        del _open[self]
        for_delivery = min(seconds * _DELIVERY_SHARE, self.forwarder.settings.close_timeout)
        self._begin_delivery(began + for_delivery, is_last=True)()
        self.forwarder.close(0)
        _finish_by(began + seconds, self.buffer.close)  # the buffer's exit hook finishes what is left
        self.sender.transport.close()

    def _hand_over(self, deadline: float) -> bool:
        return all(_finish_by(deadline, handover.drain) for handover in self._handovers)

    def _hand_over_for_good(self, deadline: float) -> None:
        for handover in self._handovers:
            handover.stop()
        if not self._hand_over(deadline):
            for handover in self._handovers:
                handover.give_up()

    def _begin_delivery(self, deadline: float, *, is_last: bool) -> Callable[[], bool]:
        """Try at once. The result waits for as long as the receiver takes data, and says if it took all."""
        failed, sender = self.forwarder.status().failed_sends, self.sender
        is_last_chance = is_last and not self._has_disk
        patience = _PATIENCE if is_last and self._has_disk else math.inf

        def is_stalled(status: ForwarderStatus) -> object:
            now, tries = time.monotonic(), status.consecutive_failures
            next_try = now + max((status.next_attempt_at or 0) - time.time(), 0)
            if status.paused or next_try >= min(deadline, (sender.sending_since or now) + patience):
                return True
            is_blip = tries < _BLIP_TRIES and next_try < sender.failing_since + _BLIP_SECONDS
            return tries and status.failed_sends > failed and not (is_blip or is_last_chance)

        self.forwarder.wake()
        return lambda: drain_unless(self.forwarder, max(deadline - time.monotonic(), 0), is_stalled)


def _finish_providers_flush(signal: str, began: float, deadline: float) -> bool:
    """Flush the exporters that the SDK's processors have not. Ours answer to their own provider."""
    is_safe = True
    for pipeline in [it for it in list(_open) if it.sender.signal.name == signal and not it._handovers]:
        if (flush := pipeline._last_flush).began < began:
            flush = pipeline.flush(1000 * (deadline - time.monotonic()))
        is_safe &= flush.is_safe
    return is_safe


def _seconds(millis: float | None) -> float:
    return max(_DEFAULT_MILLIS if millis is None else millis, 0) / 1000


def _finish_by(deadline: float, action: Callable[[], object]) -> bool:
    """Wait for work that needs the disk until the deadline, and no longer. True if it was done."""
    with suppress(SpillqError, Overdue):  # the buffer has logged it, and counted any loss
        within(max(deadline - time.monotonic(), 0), action)
        return True
    return False
