"""spillq's own warnings, where every log handler is one that exports and so would not show them."""

import logging
from collections.abc import Iterator

_EXPORTING = ("opentelemetry.", "spillq.logging")  # the modules of such handlers


def show_unheard_warnings() -> None:
    # A filter, since a handler would turn off the standard library's own last resort.
    logging.getLogger("spillq").addFilter(_show_if_unheard)


def _show_if_unheard(record: logging.LogRecord) -> bool:
    handlers, fallback = list(_handlers_of(record)), logging.lastResort
    if fallback and record.levelno >= fallback.level and any(map(_exports, handlers)):
        others = (it for it in handlers if not (_exports(it) or isinstance(it, logging.NullHandler)))
        if all(record.levelno < it.level for it in others):
            fallback.handle(record)
    return True


def _handlers_of(record: logging.LogRecord) -> Iterator[logging.Handler]:
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger:
        yield from logger.handlers
        logger = logger.parent if logger.propagate else None


def _exports(handler: logging.Handler) -> bool:
    return any(kind.__module__.startswith(_EXPORTING) for kind in type(handler).__mro__)
