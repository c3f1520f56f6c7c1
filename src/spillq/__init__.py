"""A tiered memory-plus-disk retry buffer that counts every drop."""

from importlib import import_module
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
    HeldUp,
    Losses,
    LostEntry,
    PushManyResult,
    PushResult,
    Stats,
    Totals,
)
from spillq._settings import BufferSettings

if TYPE_CHECKING:
    from spillq._inspect.lanes import inspect
    from spillq._inspect.status import DeliveryStatus, Inspection, LaneStatus, RunStatus
else:

    def __getattr__(name: str) -> object:
        """Only inspection is loaded on first use: a fork in the middle of an import can hang the child."""
        if name not in __all__:
            raise AttributeError(f"module 'spillq' has no attribute {name!r}")
        return getattr(import_module("spillq._inspect"), name)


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
    "HeldUp",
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
