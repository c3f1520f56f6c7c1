"""A tiered memory-plus-disk retry buffer that counts every drop."""

from typing import TYPE_CHECKING

from spillq._buffer import DeadLetters, Lease, RetryBuffer
from spillq._clock import Clock
from spillq._delivery.batch import Batch
from spillq._delivery.forwarder import Forwarder
from spillq._delivery.futures import Receipt
from spillq._delivery.outcomes import (
    BatchTooLarge,
    Delivered,
    DeliveryError,
    Rejected,
    Unauthorized,
    Unavailable,
)
from spillq._delivery.status import Delivery, ForwarderStatus
from spillq._errors import (
    BufferClosed,
    BufferFull,
    ConfigError,
    EncryptionKeyError,
    EntryTooLarge,
    InvalidEntry,
    SpillqError,
    StoreError,
)
from spillq._forwarder_settings import ForwarderSettings
from spillq._records import (
    Codec,
    DeadLetter,
    Drop,
    DropReason,
    Entry,
    Losses,
    LostEntry,
    PushManyResult,
    PushResult,
    Stats,
    Totals,
)
from spillq._settings import BufferSettings

if TYPE_CHECKING:
    from spillq._inspect import DeliveryStatus, Inspection, LaneStatus, RunStatus, inspect
else:

    def __getattr__(name: str) -> object:
        """Load the inspection code on first use: most programs never need it."""
        if name not in __all__:
            raise AttributeError(f"module 'spillq' has no attribute {name!r}")
        from spillq import _inspect

        return getattr(_inspect, name)


__all__ = [
    "Batch",
    "BatchTooLarge",
    "BufferClosed",
    "BufferFull",
    "BufferSettings",
    "Clock",
    "Codec",
    "ConfigError",
    "DeadLetter",
    "DeadLetters",
    "Delivered",
    "Delivery",
    "DeliveryError",
    "DeliveryStatus",
    "Drop",
    "DropReason",
    "EncryptionKeyError",
    "Entry",
    "EntryTooLarge",
    "Forwarder",
    "ForwarderSettings",
    "ForwarderStatus",
    "Inspection",
    "InvalidEntry",
    "LaneStatus",
    "Lease",
    "Losses",
    "LostEntry",
    "PushManyResult",
    "PushResult",
    "Receipt",
    "Rejected",
    "RetryBuffer",
    "RunStatus",
    "SpillqError",
    "Stats",
    "StoreError",
    "Totals",
    "Unauthorized",
    "Unavailable",
    "inspect",
]
