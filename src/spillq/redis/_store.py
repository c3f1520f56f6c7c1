"""RedisStore: the settings, and a session for each lane."""

import re
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from spillq import ConfigError
from spillq._settings import Duration, at_least, checked
from spillq._storage.protocol import StoreSession
from spillq._units import parse_duration
from spillq.redis._layout import Keys, lane_of, lane_pattern
from spillq.redis._server import Server, options_of_url
from spillq.redis._session import RedisSession

if TYPE_CHECKING:
    from redis import Redis, RedisCluster


_LONGEST = 86_400.0


def _prefix(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w.:-]{1,100}", value, re.ASCII):
        raise ValueError("expected 1 to 100 letters, digits, or any of _ . : -")
    return value


def _seconds(value: object) -> float:
    if (seconds := at_least(0.01, parse_duration)(value)) > _LONGEST:
        raise ValueError("it must be at most one day")
    return seconds


class RedisStore:
    """Keeps each lane on a Redis or Valkey server. Creating one does no I/O.

    Give a `redis://`, `rediss://` or `unix://` URL, or a `client` whose connection settings are used. These
    three may also be in the URL's query, and an argument beats the query:

    - `prefix` ("spillq") starts the name of every key.
    - `takeover_after` (30 s) is how long a process may be silent before others take what it holds.
    - `timeout` (3 s) bounds each connect, send and receive.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        client: Redis | RedisCluster | None = None,
        prefix: str | None = None,
        takeover_after: Duration | None = None,
        timeout: Duration | None = None,
    ) -> None:
        if (url is None) == (client is None):
            raise ConfigError("RedisStore needs either a url or a client, and not both")
        options = {} if url is None else options_of_url(url)

        def setting[V](name: str, given: object, default: object, parse: Callable[[object], V]) -> V:
            in_url = options.pop(name, default)
            return checked(name, in_url if given is None else given, parse)

        self.prefix = setting("prefix", prefix, "spillq", _prefix)
        self.takeover_after = setting("takeover_after", takeover_after, 30.0, _seconds)
        self.timeout = setting("timeout", timeout, 3.0, _seconds)
        self._server = Server(client, options, self.timeout)

    @property
    def location(self) -> str:
        """The server's address, without credentials."""
        return self._server.location

    def connect(self, lane: str) -> StoreSession:
        return RedisSession(self._server.link(), Keys.of(self.prefix, lane), self.takeover_after)

    def lanes(self) -> list[str]:
        """The names of the lanes under this prefix. It scans the database's keys."""
        with closing(self._server.link()) as link:
            return sorted({lane_of(key) for key in link.scan(lane_pattern(self.prefix))})

    def __str__(self) -> str:
        return self.location

    def __repr__(self) -> str:
        return f"RedisStore({self.location!r}, prefix={self.prefix!r})"
