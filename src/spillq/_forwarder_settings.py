"""The one definition of every forwarder setting: its type, default, reader and meaning."""

from typing import Annotated, TypedDict

from msgspec import Struct

from spillq._records import Order
from spillq._settings import Duration, Rule, Size, above_zero, one_of, optional
from spillq._units import MIB, parse_count, parse_duration, parse_number, parse_size, parse_switch

_MOST_CONCURRENCY = 256


def _disk_share(value: object) -> float:
    if not 0 < (share := parse_number(value)) <= 1:
        raise ValueError("it must be above 0 and at most 1")
    return float(share)


def _concurrency(value: object) -> int:
    if not 1 <= (count := parse_count(value)) <= _MOST_CONCURRENCY:
        raise ValueError(f"it must be between 1 and {_MOST_CONCURRENCY}")
    return count


def _name(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("expected a name")
    return value


class ForwarderSettings(Struct, frozen=True, kw_only=True):
    """The settings in force for one forwarder. Sizes are bytes and durations are seconds."""

    batch_entries: Annotated[int, Rule(above_zero(parse_count), "The most entries in one batch.")] = 500
    batch_bytes: Annotated[
        int, Rule(above_zero(parse_size), "The most payload bytes in one batch. A larger entry goes alone.")
    ] = MIB
    linger: Annotated[
        float, Rule(parse_duration, "How long an entry may wait for others to fill its batch.")
    ] = 0.05
    order: Annotated[
        Order, Rule(one_of(Order), "`oldest_first`, or `memory_first` to send new entries before a backlog.")
    ] = "oldest_first"
    disk_share: Annotated[
        float, Rule(_disk_share, "Under `memory_first`, the least share of batches that start on disk.")
    ] = 0.25
    partitions: Annotated[
        bool, Rule(parse_switch, "Whether entries with different attrs may overtake each other.")
    ] = True
    concurrency: Annotated[
        int, Rule(_concurrency, "How many sends may run at once. Above 1, batches can arrive out of order.")
    ] = 1
    rate_limit: Annotated[
        float | None, Rule(optional(above_zero(parse_number)), "The most entries sent in a second.")
    ] = None
    backoff_base: Annotated[
        float, Rule(above_zero(parse_duration), "The wait after a first failure. It doubles with each.")
    ] = 0.5
    backoff_max: Annotated[float, Rule(above_zero(parse_duration), "The longest wait between tries.")] = 30.0
    circuit_threshold: Annotated[
        int, Rule(above_zero(parse_count), "Failures in a row after which the circuit opens.")
    ] = 5
    auth_probe_interval: Annotated[
        float, Rule(above_zero(parse_duration), "The wait between tries while credentials are refused.")
    ] = 60.0
    close_timeout: Annotated[
        float, Rule(parse_duration, "How long closing, or the program's exit, may spend on delivery.")
    ] = 5.0
    history: Annotated[int, Rule(parse_count, "How many recent sends `status()` lists.")] = 0
    destination: Annotated[
        str | None,
        Rule(optional(_name), "A name for where `send` delivers. It is compared in place of the URL."),
    ] = None


class ForwarderOptions(TypedDict, total=False):
    """The settings as keyword arguments."""

    batch_entries: int
    batch_bytes: Size
    linger: Duration
    order: Order
    disk_share: float
    partitions: bool
    concurrency: int
    rate_limit: float | None
    backoff_base: Duration
    backoff_max: Duration
    circuit_threshold: int
    auth_probe_interval: Duration
    close_timeout: Duration
    history: int
    destination: str | None
