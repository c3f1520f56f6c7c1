"""From whatever `send` raised or returned to a verdict on its batch."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from spillq._buffer import LeaseBase, packed_note, status_of
from spillq._delivery.judging.bare_numbers import BareNumbers
from spillq._delivery.judging.items import FailedItems
from spillq._delivery.judging.table import Reading
from spillq._delivery.outcomes import Delivered, DeliveryError
from spillq._delivery.scrubbing import describe, scrub
from spillq._errors import InvalidEntry

Classification = DeliveryError | Delivered | type[DeliveryError] | type[Delivered] | None
Classifier = Callable[[Any], Classification]

logger = logging.getLogger("spillq")

_MOST_WARNINGS = 16


class Verdict(NamedTuple):
    """A failure, in the form in which it is stored and logged."""

    error: DeliveryError
    text: str
    status: int | str | None = None
    problem: bytes = b""
    items: Mapping[int, Verdict] | None = None
    """If not None, only the entries at these indices of `batch.payloads` failed. The rest were delivered."""


class Judge:
    """Classifies the outcomes of one sender, and remembers what they have shown about it."""

    def __init__(self, hook: Classifier | None, *, warn: bool = True) -> None:
        self._hook = hook
        self._numbers = BareNumbers()
        self._warn = warn
        self._unknown_types: dict[str, object] = {}

    def verdict_on(self, outcome: object, now: float, batch: LeaseBase[Any] | None = None) -> Verdict | None:
        """Ask the user's hook first, and then the table. None means delivered. This never raises."""
        try:
            if self._hook and (chosen := self._hook(outcome)) is not None:
                return _of_choice(chosen, outcome)
            return None if outcome is None or outcome is True else self._by_table(outcome, now, batch)
        except Exception as cause:
            return Verdict(DeliveryError(), f"classify failed with {describe(cause)}")

    def _by_table(self, outcome: object, now: float, batch: LeaseBase[Any] | None) -> Verdict | None:
        reading = Reading(now, None if batch is None else len(batch))
        error = reading.error_in(outcome)
        if error is None and batch is not None:
            error = self._numbers.error_in(reading.numbers, batch)
        if error is None:
            if reading.unknown and self._warn:
                self._warn_of(reading.unknown)
            return None
        if not isinstance(error, FailedItems):
            return _verdict(error, outcome)
        verdict = _verdict(error.overall, outcome)
        if batch is None or not (found := error.locate(batch)):
            return verdict
        return verdict._replace(items={index: _verdict(item, None) for index, item in found.items()})

    def _warn_of(self, kind: type) -> None:
        name, token = f"{kind.__module__}.{kind.__qualname__}", object()
        if len(self._unknown_types) < _MOST_WARNINGS and self._unknown_types.setdefault(name, token) is token:
            with suppress(Exception):
                logger.warning(
                    "send returned a %s, which spillq does not know, so it counts as delivered. If it can"
                    " mean a failure, give the forwarder a classify hook; if not, return None",
                    name,
                )


def _of_choice(chosen: object, outcome: object) -> Verdict | None:
    found = chosen() if isinstance(chosen, type) else chosen
    if isinstance(found, Delivered):
        return None
    if not isinstance(found, DeliveryError):
        raise TypeError(f"it returned a {type(found).__name__}, not a DeliveryError, Delivered or None")
    return _verdict(found, outcome)


def _verdict(error: DeliveryError, outcome: object) -> Verdict:
    text = scrub(error) or describe(outcome if isinstance(outcome, BaseException) else error)
    try:
        problem = packed_note("problem", error.problem)
    except InvalidEntry:
        problem = packed_note("problem", scrub(error.problem))
    return Verdict(error, text, status_of(error.status), problem)
