"""The record of one recent send."""

from typing import Literal

from msgspec import Struct

from spillq._delivery.outcomes import BatchTooLarge, DeliveryError, Rejected, Unauthorized, Unavailable

SendOutcome = Literal["delivered", "unavailable", "unauthorized", "rejected", "too_large", "failed"]

_OUTCOMES: dict[type[DeliveryError], SendOutcome] = {
    Unavailable: "unavailable",
    Unauthorized: "unauthorized",
    Rejected: "rejected",
    BatchTooLarge: "too_large",
}


class Delivery(Struct, frozen=True):
    """One send. `at` is when it ended, in seconds since the epoch."""

    at: float
    duration: float
    first_id: str
    entries: int
    bytes: int
    outcome: SendOutcome
    error: str | None


def outcome_of(error: DeliveryError | None) -> SendOutcome:
    if error is None:
        return "delivered"
    return next((name for kind, name in _OUTCOMES.items() if isinstance(error, kind)), "failed")
