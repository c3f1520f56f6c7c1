"""Settling a batch entry by entry, where the answer says which ones failed."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from spillq import Batch, DeliveryError, Rejected, StoreError
from spillq._delivery.batch import ack_part
from spillq._delivery.outcomes import inferred
from spillq._delivery.scrubbing import scrub
from spillq.http._endpoint import Response

Failures = Mapping[int, DeliveryError]
"""By index. An entry that is not here was stored, and one with a `Rejected` is named by the answer."""


class Request(NamedTuple):
    body: bytes
    failed_entries: Callable[[Response], Failures | None]  # None in any doubt


def refusal(response: Response, why: str, said: str) -> DeliveryError:
    """What the server `said` may quote the entry, so it is kept out of the reason, which is logged."""
    return inferred(Rejected, f"HTTP {response.status}: {why}", response.status, scrub(said))


def mildest(errors: Iterable[DeliveryError]) -> DeliveryError:
    """Nothing is refused while some part of it could still pass."""
    return min(errors, key=lambda error: error.blame)


def by_entry(items: Failures, owners: Callable[[int], int]) -> Failures:
    """An entry has failed if any of its items has."""
    failures: dict[int, DeliveryError] = {}
    for item, error in items.items():
        failures[owners(item)] = mildest((failures.get(owners(item), error), error))
    return failures


def settle(batch: Batch[Any], failures: Failures) -> DeliveryError | None:
    """Ack what was stored and bury what was refused. Return the error of the rest."""
    entries = batch.entries
    if stored := [entry for index, entry in enumerate(entries) if index not in failures]:
        ack_part(batch, stored)
    elif len({error.reason for error in failures.values()}) == 1:  # that may be an outage
        return mildest(failures.values())
    rest = []
    for index, error in sorted(failures.items()):
        if not isinstance(error, Rejected):
            rest.append(error)
            continue
        with suppress(StoreError):  # it has taken effect all the same
            batch.dead_letter(
                error.reason, status=error.status, problem=error.problem, entries=[entries[index]]
            )
    return mildest(rest) if rest else None
