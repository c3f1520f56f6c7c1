"""How long a flush or a stop waits for the receiver."""

import math
import time

from spillq import Forwarder, ForwarderStatus
from spillq._delivery.forwarder import drain_unless
from spillq.otel._sender import OtlpSender

_PATIENCE = 2.0  # seconds that a stop waits for the answer of a receiver that is known to be failing
# A failure is waited out while it is this young, as the stock exporters would: the disk may not outlive us.
_BLIP_SECONDS, _BLIP_TRIES = 3.0, 4


class Drain:
    """One spell of delivery, which begins at once and lasts for as long as the receiver takes data."""

    def __init__(self, forwarder: Forwarder[bytes], sender: OtlpSender, seconds: float) -> None:
        self._forwarder, self._sender = forwarder, sender
        self._began, self._seconds = time.monotonic(), seconds
        self._failed = forwarder.status().failed_sends
        self._last_try_at = self._began + seconds
        self._patience = math.inf
        self._blip_tries: float = _BLIP_TRIES
        self._blip_seconds = _BLIP_SECONDS
        sender.last_request_at = math.inf
        forwarder.wake()

    def wait(self) -> bool:
        """Whether all that this process holds was delivered."""
        left = max(self._began + self._seconds - time.monotonic(), 0)
        return drain_unless(self._forwarder, left, self._is_stalled) or self._has_done_its_part()

    def _has_done_its_part(self) -> bool:
        """A store that cannot be read never says that it is empty."""
        buffer = self._forwarder.buffer
        return not len(buffer) and bool(buffer.stats().store_error)

    def _is_stalled(self, status: ForwarderStatus) -> bool:
        now, sender, tries = time.monotonic(), self._sender, status.consecutive_failures
        if (since := sender.sending_since) is not None:
            return sender.failing_since < math.inf and now >= since + self._patience
        if status.in_flight:
            return False
        next_try = now + max((status.next_attempt_at or 0) - time.time(), 0)
        if status.paused or next_try >= self._last_try_at or self._has_done_its_part():
            return True
        is_blip = tries < self._blip_tries and next_try < sender.failing_since + self._blip_seconds
        return bool(tries) and status.failed_sends > self._failed and not is_blip


class LastDrain(Drain):
    """At a stop. A request that is abandoned would be repeated, so none begins in the second half."""

    def __init__(
        self,
        forwarder: Forwarder[bytes],
        sender: OtlpSender,
        seconds: float,
        *,
        has_disk: bool,
        is_child: bool,
    ) -> None:
        super().__init__(forwarder, sender, seconds)
        self._last_try_at = sender.last_request_at = self._began + seconds / 2
        if not has_disk:
            self._blip_tries = self._blip_seconds = math.inf
            return
        self._patience = _PATIENCE
        if is_child:  # its parent takes over the backlog
            self._blip_tries = 0

    def wait(self) -> bool:
        is_drained = super().wait()
        self._sender.last_request_at = math.inf if is_drained else -math.inf
        return is_drained
