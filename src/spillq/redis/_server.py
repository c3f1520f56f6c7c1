"""The only user of redis-py: connections with bounded waits, and errors without the password."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha1
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from spillq import ConfigError, StoreError

try:
    import redis
    from redis.backoff import NoBackoff
    from redis.connection import parse_url
    from redis.exceptions import NoScriptError, RedisClusterException
    from redis.retry import Retry
except ModuleNotFoundError as error:
    raise ConfigError("a Redis store needs spillq's `redis` extra (redis-py)") from error

Argument = bytes | str | int

_OWN_OPTIONS = ("prefix", "takeover_after", "timeout")


def options_of_url(url: object) -> dict[str, Any]:
    """Read a URL. No part of it goes into the error, since any part of a malformed one may be a password."""
    if isinstance(url, str):
        try:
            parts = urlsplit(url)
            # An unescaped / ? or # in a password would make the start of it pass for the address.
            if "@" not in parts.query + parts.fragment + ("" if parts.scheme == "unix" else parts.path):
                query = dict(parse_qsl(parts.query))
                options: dict[str, Any] = {name: query.pop(name) for name in _OWN_OPTIONS if name in query}
                rest = f"{url.partition('?')[0]}?{urlencode(query)}"
                options |= parse_url(rest)  # type: ignore[no-untyped-call, unused-ignore]
                if parts.scheme == "unix" or parts.path.strip("/") == "" or "db" in options:
                    return options
        except ValueError:
            pass
    raise ConfigError(
        "the store's URL cannot be read: expected redis://[[user]:password@]host[:port][/database number],"
        " the same with rediss://, or unix:///path, with any of @ / ? # in the password percent-encoded"
    )


class Server:
    """How to reach the server."""

    def __init__(self, client: object, options: dict[str, Any], timeout: float) -> None:
        self._cluster = None
        if isinstance(client, redis.RedisCluster):
            self._cluster = client
            options = _cluster_options(client)
        elif isinstance(client, redis.Redis):
            pool = client.connection_pool
            options = {**pool.connection_kwargs, "connection_class": pool.connection_class}
        elif client is not None:
            kind = f"{type(client).__module__}.{type(client).__name__}"
            raise ConfigError(f"client cannot be a {kind}: give a redis.Redis or a redis.RedisCluster")
        self._options: dict[str, Any] = options | {
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "retry": Retry(NoBackoff(), 0),  # the buffer tries again, and must not be kept waiting
            "decode_responses": False,
        }
        self.location = "a Redis cluster" if self._cluster else _location(options)
        if client is None:
            try:
                redis.ConnectionPool(**self._options).make_connection()
            except (TypeError, redis.RedisError) as error:
                raise ConfigError(f"the store's URL has an option that redis-py refuses: {error}") from None

    def link(self) -> Link:
        """A client for one session. With a pool of its own, it shares no lock or socket across a fork."""
        client = self._cluster or redis.Redis(connection_pool=redis.ConnectionPool(**self._options))
        return Link(client, self.location, self._options.get("password"))


def _cluster_options(client: redis.RedisCluster) -> dict[str, Any]:
    """A cluster client cannot be copied without I/O, so it has to be fit for use as it is."""
    options: dict[str, Any] = client.get_connection_kwargs()  # type: ignore[no-untyped-call, unused-ignore]
    if not options.get("socket_timeout") or options.get("decode_responses"):
        raise ConfigError("a RedisCluster client needs a socket_timeout, and decode_responses=False")
    return options


def _location(options: dict[str, Any]) -> str:
    database = options.get("db", 0)
    if "path" in options:
        return f"unix://{options['path']}?db={database}"
    if "connection_pool" in options:
        return "a Redis server behind Sentinel"
    secure = issubclass(options.get("connection_class", object), redis.SSLConnection)
    host = options.get("host", "localhost")
    address = f"[{host}]" if ":" in host else host
    return f"{'rediss' if secure else 'redis'}://{address}:{options.get('port', 6379)}/{database}"


class Link:
    """The few commands that a session sends. Every failure comes out as a StoreError."""

    def __init__(self, client: Any, location: str, password: object) -> None:
        self.location = location
        self._client = client
        self._password = password.decode(errors="replace") if isinstance(password, bytes) else password

    def run(self, script: bytes, keys: Sequence[str], *arguments: Argument) -> Any:
        digest = sha1(script, usedforsecurity=False).hexdigest()
        with self._errors():
            try:
                return self._client.evalsha(digest, len(keys), *keys, *arguments)
            except NoScriptError:
                return self._client.eval(script, len(keys), *keys, *arguments)

    def get_field(self, key: str, field: bytes) -> bytes | None:
        with self._errors():
            value: bytes | None = self._client.hget(key, field)
            return value

    def scan(self, pattern: str) -> list[bytes]:
        with self._errors():
            return list(self._client.scan_iter(match=pattern, count=1000))

    def close(self) -> None:
        if isinstance(self._client, redis.Redis):  # a cluster client is the user's to close
            self._client.connection_pool.disconnect()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, RedisClusterException, OSError) as error:
            self.close()  # the address may lead to another server by now, as after a failover
            # A server repeats the arguments of a command that it does not know, so the cause is not kept.
            text = str(error).partition(", with args beginning with")[0]
            text = text.replace(str(self._password), "***") if self._password else text
            raise StoreError(f"{self.location}: {type(error).__name__}: {text}") from None
