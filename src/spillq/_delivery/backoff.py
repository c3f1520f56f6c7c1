"""When the destination may be tried: back-off, the circuit, pauses and the rate limit. No I/O, no clock."""

import math
from collections.abc import Callable
from typing import Literal

from spillq._forwarder_settings import ForwarderSettings

Circuit = Literal["closed", "open", "half_open"]
Pause = Literal["user", "unauthorized"]


class Backoff:
    """Sends that began before the latest failure belong to an earlier `round`, and say nothing newer."""

    def __init__(self, settings: ForwarderSettings, random: Callable[[], float]) -> None:
        self._settings = settings
        self._random = random
        self.round = 0
        self.failures = 0
        self.user_paused = self.unauthorized = False
        self._refusals = 0
        self._retry_at = -math.inf  # our own choice, which `wake` may undo
        self._retry_after_at = -math.inf  # the destination's, which nothing shortens
        self.rate_at = -math.inf

    @property
    def paused(self) -> Pause | None:
        return "user" if self.user_paused else "unauthorized" if self.unauthorized else None

    @property
    def opens_at(self) -> float:
        """When the next send may begin, leaving the rate limit aside."""
        return math.inf if self.user_paused else max(self._retry_at, self._retry_after_at)

    @property
    def most_in_flight(self) -> int:
        return 1 if self.failures or self._is_pacing() else self._settings.concurrency

    def circuit(self, *, sending: bool) -> Circuit:
        if self.failures < self._settings.circuit_threshold:
            return "closed"
        return "half_open" if sending else "open"

    def delay(self, failures: int) -> float:
        """Between half and all of min(base * 2^(failures - 1), max): jitter comes after the cap."""
        settings = self._settings
        ceiling = min(settings.backoff_base * 2.0 ** min(failures - 1, 200), settings.backoff_max)
        return self._jitter(ceiling)

    def _jitter(self, seconds: float) -> float:
        return seconds * (1 - self._random() / 2)

    def sending(self, entries: int, now: float) -> None:
        if self._settings.rate_limit:
            self.rate_at = max(self.rate_at, now) + entries / self._settings.rate_limit

    def succeeded(self, round: int) -> None:
        self._refusals = 0
        self._answered(round)

    def rejected(self, round: int, now: float) -> None:
        self._answered(round)
        self._refusals += 1
        if self._is_pacing():
            # A steady pace, not a growing one: good entries may be waiting behind many bad ones.
            self._retry_at = max(self._retry_at, now + self.delay(2))

    def _is_pacing(self) -> bool:
        """Whether there have been more refusals in a row than the search for one bad entry takes."""
        return self._refusals > self._settings.batch_entries.bit_length() + 1

    def _answered(self, round: int) -> None:
        if round == self.round:
            self.failures, self.unauthorized = 0, False

    def failed(self, round: int, now: float, retry_after: float | None = None) -> None:
        if retry_after:
            self._retry_after_at = max(self._retry_after_at, now + retry_after)
        if round == self.round:
            self.round += 1
            self.failures += 1
            self.unauthorized = False
            self._retry_at = now + self.delay(self.failures)

    def auth_failed(self, now: float) -> None:
        self.failed(self.round, now)
        self.unauthorized = True
        self._retry_at = now + self._settings.auth_probe_interval

    def inherit(self, parent: "Backoff") -> None:
        self.user_paused, self._retry_after_at = parent.user_paused, parent._retry_after_at

    def wake(self) -> None:
        if not self.unauthorized:
            self._retry_at = -math.inf

    def pause(self) -> None:
        self.user_paused = True

    def resume(self) -> None:
        self.user_paused = self.unauthorized = False
        self.wake()
