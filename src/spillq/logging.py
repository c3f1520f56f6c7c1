"""A handler that puts the standard library's log records in a buffer."""

import logging
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from datetime import date
from itertools import islice
from typing import Any

from spillq import BufferClosed, ConfigError, EntryTooLarge, Forwarder, RetryBuffer, SpillqError
from spillq._config import resolve
from spillq._delivery.base import give_up_lane
from spillq._delivery.destinations import Destination
from spillq._delivery.outcomes import SENDING
from spillq._forwarder_settings import ForwarderOptions, ForwarderSettings
from spillq._inspect.side_lanes import own_lane
from spillq._unheard import show_unheard_warnings

__all__ = ["BufferHandler"]

MAX_DEPTH = 10  # of the containers in an extra
MAX_VALUES = 10_000  # in all the extras of one record

_BUILT_IN = tuple(vars(logging.LogRecord("", 0, "", 0, "", (), None)))
_STANDARD = frozenset({*_BUILT_IN, "message", "asctime"})
_SCALARS = frozenset({str, int, bool, type(None)})
_PLAIN_FORMATTER = logging.Formatter()

_outdated: weakref.WeakSet[Forwarder[Any]] = weakref.WeakSet()  # of handlers that `dictConfig` has closed


class _Thread(threading.local):
    busy = False


class BufferHandler(logging.Handler):
    """Pushes each record as a dict. It never raises into the program, and never feeds on its own records.

    Give it a `buffer`, or the `directory` and settings of one that it should own. With a `url` (and `http`,
    the options of an HttpSender) or a `send`, it also runs a forwarder. Records of the loggers in `ignore`,
    and of their children, are left out.
    """

    _owned: tuple[Any, ...] = ()  # `logging.shutdown` also visits a handler whose constructor raised

    def __init__(
        self,
        buffer: RetryBuffer[Any] | None = None,
        level: int | str = logging.NOTSET,
        *,
        url: str | None = None,
        http: Mapping[str, Any] | None = None,
        send: Callable[[Any], object] | None = None,
        ignore: Iterable[str] = (),
        **settings: Any,
    ) -> None:
        send = _sender(url, http, send)
        forwarding = {key: settings.pop(key) for key in settings.keys() & ForwarderOptions.__annotations__}
        if forwarding and not send:
            raise ConfigError(f"{min(forwarding)} is a forwarder's setting: give a url or a send too")
        if buffer is not None and not isinstance(buffer, RetryBuffer):
            raise ConfigError(
                f"buffer cannot be a {type(buffer).__name__}: give a RetryBuffer, or directory="
            )
        if buffer is not None and settings:
            raise ConfigError(f"buffer and {min(settings)} were both given; an open buffer has its settings")
        names = [ignore] if isinstance(ignore, str) else ignore
        self._ignored = tuple(f"{name}." for name in ("spillq", *names))
        self._thread = _Thread()
        super().__init__(level)
        show_unheard_warnings()
        for earlier in list(_outdated) if send and _is_reconfiguring() else ():
            give_up_lane(earlier)  # this may be its successor, with a corrected URL
        with ExitStack() as choice:
            if send and buffer is None:
                destination = Destination.of(send, resolve(ForwarderSettings, forwarding).destination)
                settings["name"] = choice.enter_context(own_lane(settings, destination))
            self.buffer: RetryBuffer[Any] = RetryBuffer(**settings) if buffer is None else buffer
            self.forwarder = Forwarder(self.buffer, send, **forwarding) if send else None
        limits = self.buffer.settings
        may_refuse = limits.when_full != "drop_oldest" or limits.sync_interval == 0
        self._push = self.buffer.offer if may_refuse else self.buffer.push
        self._owned = (self.forwarder, self.buffer if buffer is None else None)
        if self.forwarder:  # a buffer alone closes itself when it is collected
            weakref.finalize(self, _close_in_background, self._owned).atexit = False

    def handle(self, record: logging.LogRecord) -> bool:
        # Without the handler's lock: the buffer has its own, and one waiting thread must not stop the others.
        if not self.filters:
            self.emit(record)
        elif passed := self.filter(record):
            self.emit(passed if isinstance(passed, logging.LogRecord) else record)
        else:
            return False
        return True

    def emit(self, record: logging.LogRecord) -> None:
        thread = self._thread
        if thread.busy or SENDING.get() or f"{record.name}.".startswith(self._ignored):
            return
        thread.busy = True
        try:
            payload = self.to_payload(record)
            try:
                self._push(payload)
            except EntryTooLarge, BufferClosed:
                self.buffer.offer(payload)  # counts the loss
        except Exception:
            self.handleError(record)
        finally:
            thread.busy = False

    def to_payload(self, record: logging.LogRecord) -> Any:
        """What is stored for a record. Override it for another shape."""
        try:
            message = self.formatter.format(record) if self.formatter else record.getMessage()
        except Exception as error:
            message = f"{_text(record.msg)} (not formatted: {type(error).__name__})"
        payload: dict[str, Any] = {
            "time": record.created,
            "level": record.levelname,
            "logger": record.name,
            "message": message,
            "file": record.pathname,
            "line": record.lineno,
            "function": record.funcName,
            "process": record.process,
            "thread": record.threadName,
        }
        if record.exc_info and record.exc_info[0]:
            payload["exception"] = record.exc_text or _PLAIN_FORMATTER.formatException(record.exc_info)
        elif record.exc_text:
            payload["exception"] = record.exc_text
        if record.stack_info:
            payload["stack"] = record.stack_info
        if extra := _extra_of(record.__dict__):
            payload["extra"] = extra
        return payload

    def flush(self) -> None:
        """Make every record so far durable, if the disk allows."""
        if self._owned and not _is_reconfiguring():
            with suppress(SpillqError):
                self.buffer.sync()

    def close(self) -> None:
        """Deliver what a healthy destination takes, and close what this handler opened."""
        if not _is_reconfiguring():
            _close(self._owned)
        elif self._owned and self.forwarder:
            _outdated.add(self.forwarder)
        super().close()


def _is_reconfiguring() -> bool:
    """Whether this thread is in `dictConfig` or its like, which web servers call late.

    That closes every handler, even one that stays attached, and holds a lock that our threads need to log.
    So the handler carries on, and is closed when it is collected.
    """
    return bool(logging._lock._is_owned())  # type: ignore[attr-defined]


def _close(parts: Iterable[Any]) -> None:
    for part in parts:
        if part is not None:
            part.close()


def _close_in_background(parts: Iterable[Any]) -> None:
    with suppress(RuntimeError):  # the interpreter is exiting, and the exit hooks do the same
        threading.Thread(target=_close, args=(parts,), name="spillq-close", daemon=True).start()


def _sender(
    url: str | None, http: Mapping[str, Any] | None, send: Callable[[Any], object] | None
) -> Callable[[Any], object] | None:
    if url and send:
        raise ConfigError("url and send were both given; a handler has one destination")
    if not url:
        if http:
            raise ConfigError("http holds the options for a url, and no url was given")
        return send
    from spillq.http import HttpSender  # urllib3 is slow to import

    # By key, because dictConfig resolves "ext://" values only on lookup.
    return HttpSender(url, **{name: http[name] for name in http} if http else {})


def _extra_of(fields: dict[str, Any]) -> dict[str, Any]:
    """A record has its standard fields first, unless a filter has removed one."""
    names = islice(fields, len(_BUILT_IN) - 1, None)
    extra, is_plain = {}, len(fields) < MAX_VALUES
    for name in names if next(names, None) == _BUILT_IN[-1] else fields:
        if name not in _STANDARD:
            extra[name] = value = fields[name]
            is_plain = is_plain and type(value) in _SCALARS and type(name) is str
    return extra if is_plain else _Flattener().plain(extra, 0)


class _Flattener:
    """Turns extras into values that both msgpack and JSON can hold, within bounds."""

    def __init__(self) -> None:
        self._room = MAX_VALUES

    def plain(self, value: Any, depth: int) -> Any:
        self._room -= 1
        if type(value) in _SCALARS or (isinstance(value, float) and math.isfinite(value)):
            return value
        try:
            if isinstance(value, Mapping | list | tuple | set | frozenset):
                return self._container(value, depth + 1) if depth < MAX_DEPTH and self._room > 0 else "..."
            return value.isoformat() if isinstance(value, date) else _text(value)
        except Exception:  # another thread changed it, say
            return f"<unprintable {type(value).__name__}>"

    def _container(self, value: Any, depth: int) -> Any:
        room = self._room
        if isinstance(value, Mapping):
            pairs = {_text(key): self.plain(item, depth) for key, item in islice(value.items(), room)}
            return pairs | {"...": "..."} if len(value) > room else pairs
        items = [self.plain(item, depth) for item in islice(value, room)]
        return [*items, "..."] if len(value) > room else items


def _text(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"
