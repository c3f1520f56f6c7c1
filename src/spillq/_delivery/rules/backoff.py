"""How long to wait, and how many tries are left."""

import math

from spillq._forwarder_settings import ForwarderSettings


def delay(settings: ForwarderSettings, failures: int, chance: float) -> float:
    """Between half and all of min(base * 2^(failures - 1), max): jitter comes after the cap."""
    return min(settings.backoff_base * 2.0 ** min(failures - 1, 200), settings.backoff_max) * (1 - chance / 2)


class Backoff:
    __slots__ = ("_retry_at", "_settings", "failures", "retry_after_at", "unauthorized")

    def __init__(self, settings: ForwarderSettings) -> None:
        self._settings = settings
        self.failures = 0
        self.unauthorized = False
        self._retry_at = -math.inf  # our own choice, which `wake` may undo
        self.retry_after_at = -math.inf  # the destination's, which nothing shortens

    @property
    def opens_at(self) -> float:
        return max(self._retry_at, self.retry_after_at)

    @property
    def is_long(self) -> bool:
        """Whether the wait is more than the first step of a back-off."""
        is_asked_for = self.unauthorized or self.retry_after_at > self._retry_at
        return self.failures > (0 if is_asked_for else 1)

    def failed(self, now: float, chance: float, *, unauthorized: bool = False) -> None:
        self.failures += 1
        self.unauthorized = unauthorized
        settings = self._settings
        wait = settings.auth_probe_interval if unauthorized else delay(settings, self.failures, chance)
        self._retry_at = now + wait

    def obey(self, retry_after_at: float) -> None:
        self.retry_after_at = max(self.retry_after_at, retry_after_at)

    def succeeded(self) -> None:
        self.failures, self.unauthorized, self._retry_at = 0, False, -math.inf

    def wake(self) -> None:
        if not self.unauthorized:
            self._retry_at = -math.inf

    def resume(self) -> None:
        self.unauthorized = False
        self.wake()


class Allowance:
    """A number of tries that may be spent at once, and that come back one each `interval`.

    It can be overdrawn by as many again. What is spent is also spent of the `shared` one.
    """

    __slots__ = ("_full_at", "_interval", "_shared", "_tries")

    def __init__(self, tries: int, interval: float, shared: Allowance | None = None) -> None:
        self._tries = tries
        self._interval = interval
        self._full_at = -math.inf
        self._shared = shared

    def next_at(self, reserved: int = 0) -> float:
        """From when there is a try left, beyond those that are reserved."""
        if reserved >= self._tries:
            return math.inf
        at = self._full_at - (self._tries - 1 - reserved) * self._interval
        return max(at, self._shared.next_at(reserved)) if self._shared else at

    def is_full(self, now: float) -> bool:
        return now >= self._full_at

    def spend(self, now: float) -> None:
        self._full_at = min(
            max(self._full_at, now) + self._interval, now + (2 * self._tries - 1) * self._interval
        )
        if self._shared:
            self._shared.spend(now)

    def refill(self, *, shared_too: bool = False) -> None:
        self._full_at = -math.inf
        if shared_too and self._shared:
            self._shared.refill()
