"""A tiered memory-plus-disk retry buffer that counts every drop."""

from importlib import import_module
from typing import TYPE_CHECKING

from spillq._buffer import DeadLetters, Lease, RetryBuffer
from spillq._clock import Clock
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
    from spillq._delivery.batch import Batch
    from spillq._delivery.forwarder import Forwarder
    from spillq._delivery.futures import Receipt
    from spillq._delivery.outcomes import *  # noqa: F403
    from spillq._delivery.status import Delivery, ForwarderStatus
    from spillq._inspect.lanes import inspect
    from spillq._inspect.status import DeliveryStatus, Inspection, LaneStatus, RunStatus
else:
    _LAZY = "_delivery.outcomes", "_delivery.status", "_delivery.forwarder", "_inspect"

    def __getattr__(name: str) -> object:
        """Load delivery and inspection on first use: a program that only buffers needs neither."""
        for home in _LAZY if name in __all__ else ():
            if hasattr(module := import_module(f"spillq.{home}"), name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'spillq' has no attribute {name!r}")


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
