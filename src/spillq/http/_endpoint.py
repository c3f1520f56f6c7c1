"""One URL to POST to: its connections, TLS and credentials."""

import os
import ssl
import zlib
from collections.abc import Mapping
from typing import Literal

import urllib3
from msgspec import Struct
from urllib3.exceptions import HTTPError, NewConnectionError, ReadTimeoutError

from spillq import ConfigError, Unavailable
from spillq._delivery.outcomes import TimedOut, as_hint
from spillq._delivery.scrubbing import scrub
from spillq._settings import PathLike
from spillq.http._deadline import Deadline, heed_deadlines
from spillq.http._headers import masked
from spillq.http._proxies import checked_proxy, pool_through, proxy_from_environment
from spillq.http._urls import basic_auth, checked_url

Compression = Literal["gzip", "deflate"]
TlsFiles = tuple[PathLike | None, PathLike | None, PathLike | None]  # as `tls_context` takes them

MAX_ANSWER_BYTES = 16 << 20  # a bulk answer has some hundred bytes for each item

_READ = 64 << 10
_KEPT_CONNECTIONS = 32


class Response(Struct, frozen=True):
    """A server's answer. `body` is its first 16 MiB, and `headers` ignores case."""

    status: int
    headers: Mapping[str, str]
    body: bytes


def compress(body: bytes, compression: Compression) -> bytes:
    return zlib.compress(body, level=1, wbits=31 if compression == "gzip" else 15)


def tls_context(
    ca_file: PathLike | None, client_certificate_file: PathLike | None, client_key_file: PathLike | None
) -> ssl.SSLContext:
    if client_key_file and not client_certificate_file:
        raise ConfigError("client_key_file needs a client_certificate_file")
    reading = ca_file
    try:
        context = ssl.create_default_context(cafile=ca_file)
        if reading := client_certificate_file:
            # The empty password keeps OpenSSL from asking for one on the terminal.
            context.load_cert_chain(reading, client_key_file, password="")
    except OSError as error:
        raise ConfigError(f"cannot use {reading} for TLS (expected PEM, with its key): {error}") from None
    return context


class Endpoint:
    """Thread-safe. It follows no redirect and retries nothing: that is the forwarder's job."""

    def __init__(
        self,
        url: str,
        *,
        timeout: float | None,
        tls: ssl.SSLContext | TlsFiles | None = None,
        proxy: str | bool = True,
    ) -> None:
        parsed = checked_url("the URL", url)
        self._url = parsed._replace(auth=None, fragment=None).url
        self._headers = {"user-agent": "spillq", **basic_auth("authorization", parsed)}
        self._timeout, self._tls = timeout, tls
        self._context()
        if proxy and proxy is not True:  # the environment's must not keep the program from starting
            checked_proxy(proxy)
        self._proxy = proxy_from_environment(parsed) if proxy is True else proxy or None
        self._pools: dict[int, urllib3.PoolManager] = {}
        self.origin = f"{parsed.scheme}://{parsed.netloc}"  # a path or a query may hold a secret

    def _context(self) -> ssl.SSLContext | None:
        if isinstance(self._tls, tuple):
            return tls_context(*self._tls) if any(self._tls) else None
        return self._tls

    def _pool(self) -> urllib3.PoolManager:
        """Connections are per process: a forked child must not talk on its parent's sockets."""
        if (pool := self._pools.get(os.getpid())) is None:
            options = {"timeout": self._timeout, "retries": False, "maxsize": _KEPT_CONNECTIONS}
            try:
                pool = heed_deadlines(pool_through(self._proxy, ssl_context=self._context(), **options))
            except ConfigError as error:  # as while a certificate is being replaced
                raise Unavailable(error) from None
            self._pools = {os.getpid(): pool}
        return pool

    def post(self, body: bytes, headers: Mapping[str, str]) -> Response:
        """Return the answer, whatever its status, or raise Unavailable. Header names are lower-case."""
        headers = {**self._headers, **headers, "content-length": str(len(body))}
        pool, deadline = self._pool(), Deadline(self._timeout, body)
        options = {"headers": headers, "body": deadline.pieces(), "preload_content": False}
        try:
            with deadline:
                answer = pool.urlopen("POST", self._url, redirect=False, **options)
                content = _read(answer)
        except (HTTPError, OSError) as error:
            raise self._failure(error, connected=deadline.connected) from error
        if answer.status >= 300:
            content = masked(content, headers.items())
        return Response(answer.status, answer.headers, content)

    def _failure(self, error: Exception, *, connected: bool) -> Unavailable:
        cause = error.__cause__ if isinstance(error, NewConnectionError) else None
        reason = scrub(f"{self.origin}: {cause or error}")
        if not connected:
            return Unavailable(reason)
        slow = any(isinstance(it, ReadTimeoutError | TimeoutError) for it in (error, *error.args))
        return TimedOut(reason) if slow else as_hint(Unavailable(reason))

    def close(self) -> None:
        """The next request looks the host up, reads the TLS files and connects afresh."""
        self._pools = {}  # urllib3 closes a pool's sockets once nothing uses it


def _read(answer: urllib3.BaseHTTPResponse) -> bytes:
    content = bytearray()
    try:
        while len(content) < MAX_ANSWER_BYTES and (piece := answer.read1(_READ, decode_content=True)):
            content += piece
    except HTTPError, OSError:
        # The status has arrived, and it decides, unless the rest could have named items that failed.
        if answer.status < 300 and (content[:1] == b"{" or "json" in answer.headers.get("content-type", "")):
            raise
    finally:
        if not answer.isclosed():  # type: ignore[attr-defined]
            answer.close()
        answer.release_conn()
    return bytes(content)
