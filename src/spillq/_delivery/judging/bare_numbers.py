"""Tells a bare HTTP status from a count, by what the sender has returned before.

A number that could be a failing status is one, until the sender has returned a number that could not.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from http import HTTPStatus
from typing import Any

from spillq._buffer import LeaseBase
from spillq._delivery.outcomes import DeliveryError, Unavailable, as_hint

_FAILING = frozenset((*range(300, 309), *range(400, 600)))
_STATUSES = _FAILING | {*range(200, 209), 226}
_OF_PROXIES = (
    419,
    420,
    440,
    444,
    449,
    *range(460, 465),
    *range(494, 500),
    509,
    *range(520, 531),
    561,
    598,
    599,
)
TELLING_LENGTH = 199  # or fewer entries: no such number is a status
_IN_USE = frozenset((*HTTPStatus, *_OF_PROXIES))


class MayBeCount(DeliveryError):
    """The number is also the batch's length. The answer to a batch of `TELLING_LENGTH` shows which it was."""


class _Counts(IntEnum):
    NOTHING = 0
    ENTRIES = 1  # so far always the batch's length, so another number may be a status after all
    SOMETHING = 2


class BareNumbers:
    def __init__(self) -> None:
        self._counts: dict[int, _Counts] = {}

    def error_in(self, numbers: Mapping[int, Sequence[int]], batch: LeaseBase[Any]) -> DeliveryError | None:
        """`numbers` are grouped by their place in the result, since `(status, count)` has one of each."""
        for place, group in numbers.items():
            counts = self._counts.get(place, _Counts.NOTHING)
            if counts is not _Counts.SOMETHING:
                counts = self._counts[place] = max(counts, *(_shown_by(number, batch) for number in group))
            for number in group if counts is not _Counts.SOMETHING else ():
                if number in _FAILING and not (counts is _Counts.ENTRIES and number == len(batch)):
                    return _failure(number, len(batch))
        return None


def _failure(number: int, entries: int) -> DeliveryError:
    """An unexplained batch gets split, and then a sender that counts gives itself away."""
    reason = (
        f"send returned {number}, which is taken for an HTTP status;"
        " return the response, or None if the batch was delivered"
    )
    if number == entries:
        return MayBeCount(reason)
    return DeliveryError(reason) if entries > 1 else as_hint(Unavailable(reason))


def _shown_by(number: int, batch: LeaseBase[Any]) -> _Counts:
    if number <= 0:  # which also stands for "no connection" among statuses
        return _Counts.NOTHING
    # No smaller batch would help a lone entry of 450 bytes, but no server says 450.
    if number in _STATUSES and (number in _IN_USE or not _is_near(number, batch)):
        return _Counts.NOTHING
    return _Counts.ENTRIES if number == len(batch) else _Counts.SOMETHING


def _is_near(number: int, batch: LeaseBase[Any]) -> bool:
    return number in (len(batch), batch.events) or number / 2 <= batch.size <= number * 2
