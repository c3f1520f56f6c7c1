"""One signal's buffer and forwarder, and the deadlines of flushing and closing them."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from spillq import BufferSettings, Forwarder, ForwarderStatus, RetryBuffer, SpillqError
from spillq._config import arguments_from, resolve
from spillq._delivery.destinations import Destination
from spillq._delivery.forwarder import drain_unless
from spillq._forwarder_settings import ForwarderOptions, ForwarderSettings
from spillq._inspect.side_lanes import own_lane
from spillq._platform import lifecycle
from spillq._platform.threads import Overdue, within
from spillq._settings import checked, rules
from spillq.otel._directory import default_directory
from spillq.otel._options import Options
from spillq.otel._sender import OtlpSender

MAX_REQUEST_BYTES = 4_000_000  # under gRPC's default limit of 4 MiB, even if compression adds to it

_FORWARDER_ARGUMENTS = {*ForwarderOptions.__annotations__, "on_dead_letter"}
_LINGER = 0.2  # seconds; exports that follow each other closely share a request, and stay off the disk
_PATIENCE = 2.0  # seconds that closing waits for a receiver that says nothing
_DELIVERY_SHARE = 0.8  # of a deadline; the rest is for the disk


class Pipeline:
    def __init__(
        self, options: Options, settings: Mapping[str, Any], most_bytes: int, *, merge: bool
    ) -> None:
        self.sender = OtlpSender(options)
        storing = {name: value for name, value in settings.items() if name not in _FORWARDER_ARGUMENTS}
        forwarding = {name: value for name, value in settings.items() if name in _FORWARDER_ARGUMENTS}
        storing = _storing(storing, options.signal.name)
        defaults: dict[str, Any] = {"batch_bytes": most_bytes, "linger": _LINGER}
        defaults |= {} if merge else {"batch_entries": 1}
        given = arguments_from(None, "forwarder", forwarding)  # arguments and variables beat our defaults
        name = resolve(ForwarderSettings, {"destination": given.get("destination")}).destination
        with own_lane(storing, Destination.of(self.sender, name), insists=True) as lane:
            storing["name"] = lane
            self.buffer: RetryBuffer[bytes] = RetryBuffer(**storing)
            try:
                self.forwarder = Forwarder(self.buffer, self.sender, **defaults | given)
            except BaseException:
                self.buffer.close()
                raise
        limits = self.buffer.settings
        self.most_bytes = min(most_bytes, limits.max_memory_bytes // 2, limits.max_disk_bytes // 4)
        self.closed = False
        # In the forwarder's place: at exit, three signals must not each wait long for a silent receiver.
        lifecycle.unregister(self.forwarder)
        lifecycle.register(self)

    def after_fork(self) -> None:
        self.sender.after_fork()
        self.forwarder.after_fork()

    def at_exit(self) -> None:
        self._deliver(self.forwarder.settings.close_timeout, _PATIENCE)

    def flush(self, seconds: float) -> bool:
        """True if everything was delivered. What was not is made durable."""
        deadline = time.monotonic() + seconds
        if self.closed or self._deliver(seconds * _DELIVERY_SHARE, math.inf):
            return not len(self.buffer) and not self.closed
        _finish_by(deadline, self.buffer.sync)
        return False

    def close(self, seconds: float) -> None:
        if self.closed:
            return
        self.closed = True
        deadline = time.monotonic() + seconds
        lifecycle.unregister(self)
        self._deliver(min(seconds * _DELIVERY_SHARE, self.forwarder.settings.close_timeout), _PATIENCE)
        self.forwarder.close(0)
        _finish_by(deadline, self.buffer.close)
        self.sender.transport.close()

    def _deliver(self, seconds: float, patience: float) -> bool:
        """Try at once, and go on for as long as the receiver takes data."""
        deadline, failed = time.monotonic() + seconds, self.forwarder.status().failed_sends

        def is_stalled(status: ForwarderStatus) -> object:
            now, wait = time.monotonic(), max((status.next_attempt_at or 0) - time.time(), 0)
            silent_at = (self.sender.sending_since or now) + patience
            failing = status.consecutive_failures and status.failed_sends > failed
            return failing or status.paused or now + wait >= min(deadline, silent_at)

        self.forwarder.wake()
        return drain_unless(self.forwarder, max(seconds, 0), is_stalled)


def _storing(arguments: Mapping[str, Any], signal: str) -> dict[str, Any]:
    settings = {"disk_limit_scope": "directory", **arguments_from(None, "buffer", arguments)}
    if "directory" not in settings and "store" not in settings:
        settings["directory"] = str(default_directory())
    if "name" in settings:  # a prefix, since signals cannot share a lane
        signal = f"{checked('name', settings['name'], rules(BufferSettings)['name'].parse)}-{signal}"
    return {**settings, "name": signal}


def _finish_by(deadline: float, action: Callable[[], object]) -> None:
    """Wait for the disk until the deadline, and no longer. The buffer's exit hook finishes what is left."""
    with suppress(SpillqError, Overdue):  # the buffer has logged it, and counted any loss
        within(max(deadline - time.monotonic(), 0), action)
