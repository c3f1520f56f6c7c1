"""A tiered memory-plus-disk retry buffer that counts every drop."""

from importlib import import_module
from typing import TYPE_CHECKING

import spillq._platform.lifecycle  # noqa: F401 - an exit hook cannot be added once the exit has begun

if TYPE_CHECKING:
    from spillq._buffer import DeadLetters, Lease, RetryBuffer
    from spillq._clock import Clock
    from spillq._delivery.batch import Batch
    from spillq._delivery.forwarder import Forwarder
    from spillq._delivery.futures import Receipt
    from spillq._delivery.outcomes import *  # noqa: F403
    from spillq._delivery.status import Delivery, ForwarderStatus
    from spillq._errors import *  # noqa: F403
    from spillq._forwarder_settings import ForwarderSettings
    from spillq._inspect.lanes import inspect
    from spillq._inspect.status import DeliveryStatus, Inspection, LaneStatus, RunStatus
    from spillq._records import *  # noqa: F403
    from spillq._settings import BufferSettings
else:
    _HOMES = "_errors _clock _records _settings _forwarder_settings _buffer"
    _HOMES += " _delivery.outcomes _delivery.status _delivery.forwarder _inspect"

    def __getattr__(name: str) -> object:
        """Load each part on first use: a program that only buffers needs no delivery, for example."""
        for home in _HOMES.split() if name in __all__ else ():
            if hasattr(module := import_module(f"spillq.{home}"), name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'spillq' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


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
