"""One deadline for a whole request. A socket's time-out starts again with every byte that arrives."""

import http.client
import io
import math
import time
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any

import urllib3

_PIECE = 64 << 10  # each earns a time-out of its own, so a slow link can still carry a large body

_current: ContextVar[Deadline] = ContextVar("spillq.deadline")


class Deadline:
    """Within its `with` block, it bounds this thread's reads from a pool that `heed_deadlines` has seen."""

    def __init__(self, timeout: float | None, body: bytes) -> None:
        self.connected = False
        self._timeout = timeout
        self._body = memoryview(body)
        self._start()

    def _start(self) -> None:
        self._at = time.monotonic() + (self._timeout or math.inf) * (1 + len(self._body) / _PIECE)

    def next_wait(self) -> float | None:
        if (left := self._at - time.monotonic()) <= 0:
            raise TimeoutError("the request timed out")
        return self._timeout and min(self._timeout, left)

    def pieces(self) -> Iterator[memoryview]:
        """The body. It is first asked for once there is a connection."""
        self.connected = True
        self._start()  # an address that did not answer must not use up the time of the one that did
        for start in range(0, len(self._body), _PIECE):
            yield self._body[start : start + _PIECE]

    def __enter__(self) -> None:
        self._token = _current.set(self)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)


class _TimedReader(io.RawIOBase):
    def __init__(self, sock: Any, source: Any) -> None:
        self._socket, self._source, self._deadline = sock, source, _current.get()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> Any:
        self._socket.settimeout(self._deadline.next_wait())
        return self._source.readinto(buffer)

    def close(self) -> None:
        self._source.close()
        super().close()


class _TimedResponse(http.client.HTTPResponse):
    def __init__(self, sock: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_TimedReader(sock, self.fp.detach()))


@cache
def _timed(pool: Any) -> Any:
    plain = pool.ConnectionCls
    connection = type(plain.__name__, (plain,), {"response_class": _TimedResponse})
    return type(pool.__name__, (pool,), {"ConnectionCls": connection})


def heed_deadlines(manager: urllib3.PoolManager) -> urllib3.PoolManager:
    manager.pool_classes_by_scheme = {name: _timed(it) for name, it in manager.pool_classes_by_scheme.items()}
    return manager
