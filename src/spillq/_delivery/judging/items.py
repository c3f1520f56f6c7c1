"""Matches the failed items that an answer names to the entries of a batch.

Only the answer is seen, never the request. A wrong match would ack an entry that failed, so in any doubt
there is none, and the whole batch has failed.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from spillq._buffer import LeaseBase
from spillq._delivery.outcomes import DeliveryError


class Naming(NamedTuple):
    """How an answer names its items, which are numbered as in the keys of `FailedItems.errors`."""

    items: int | None = None  # how many the request had, if the answer shows it
    ids: Mapping[int, object] | None = None
    id_field: str = ""  # where a payload that is itself an item has its id
    in_order: bool = False  # whether an item's number is its place in the request


class FailedItems(DeliveryError):
    """An answer in which some items failed. It never leaves the classifier."""

    def __init__(self, errors: Mapping[int, DeliveryError], naming: Naming | None = None) -> None:
        super().__init__()
        self.errors = errors
        self.naming = naming

    @property
    def overall(self) -> DeliveryError:
        """The failure of the batch as a whole. Nothing is refused while some item could still pass."""
        return min(self.errors.values(), key=lambda error: error.blame)

    def locate(self, batch: LeaseBase[Any]) -> dict[int, DeliveryError] | None:
        """The errors by their entries' indices, or None if they cannot be matched safely."""
        naming, entries = self.naming, batch.entries
        payloads = [entry.payload for entry in entries]
        if naming is None or naming.items not in (None, len(entries)):
            return None
        for known in ([entry.id for entry in entries], [_id_in(it, naming.id_field) for it in payloads]):
            if naming.ids and (places := _places(naming.ids, known)):
                return {places[number]: error for number, error in self.errors.items()}
        untouched = list(map(id, payloads)) == list(map(id, batch.payloads))  # not sorted in place
        return dict(self.errors) if naming.in_order and untouched else None


def _places(ids: Mapping[int, object], known: Sequence[str | None]) -> dict[int, int] | None:
    """Where each item is among the entries, if these all have ids of their own and each item has one."""
    index_of = {name: index for index, name in enumerate(known)}
    if None in index_of or len(index_of) < len(known):
        return None
    places = {number: index_of.get(str(name), -1) for number, name in ids.items()}
    return places if -1 not in places.values() and len(set(places.values())) == len(places) else None


def _id_in(payload: object, field: str) -> str | None:
    if field and isinstance(payload, str | bytes):
        with suppress(msgspec.DecodeError, ValueError, RecursionError):
            payload = msgspec.json.decode(payload)
    name = payload.get(field) if isinstance(payload, Mapping) else None
    return None if name is None else str(name)
