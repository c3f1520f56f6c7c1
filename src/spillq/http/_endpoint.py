"""One URL to POST to: its connections, TLS, proxy and credentials."""

import os
import ssl
import urllib.request
import zlib
from base64 import b64encode
from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import unquote_to_bytes

import urllib3
from msgspec import Struct
from urllib3.exceptions import HTTPError, LocationParseError, NewConnectionError
from urllib3.util import Url, parse_url

from spillq import ConfigError, Unavailable
from spillq._delivery.scrubbing import scrub
from spillq._settings import PathLike
from spillq.http._headers import masked

Compression = Literal["gzip", "deflate"]

MAX_ANSWER_BYTES = 64 << 10

_PIECE = 64 << 10  # the time-out applies to each piece, so a slow link can still carry a large body
_KEPT_CONNECTIONS = 32


class TimedOut(Unavailable):
    """The destination took the request, or part of it, and gave no answer in time."""


class Response(Struct, frozen=True):
    """A server's answer. `body` is its first 64 KiB, and `headers` ignores case."""

    status: int
    headers: Mapping[str, str]
    body: bytes


def compress(body: bytes, compression: Compression) -> bytes:
    return zlib.compress(body, level=1, wbits=31 if compression == "gzip" else 15)


def checked_url(name: str, url: str) -> Url:
    try:
        parsed = parse_url(url)
    except (LocationParseError, TypeError):
        parsed = Url()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        shown = scrub(url).rpartition("@")[2]
        raise ConfigError(f"{name} cannot be {shown!r}: expected a URL like https://host:port/path")
    return parsed


def _basic(header: str, url: Url) -> dict[str, str]:
    if not url.auth:
        return {}
    user, _, password = url.auth.partition(":")
    return {header: "Basic " + b64encode(unquote_to_bytes(f"{user}:{password}")).decode()}


def _proxy_from_environment(url: Url) -> str | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme or "") or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(url.netloc or ""):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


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
        self, url: str, *, timeout: float | None, tls: ssl.SSLContext | None, proxy: str | bool = True
    ) -> None:
        parsed = checked_url("the URL", url)
        self._url = parsed._replace(auth=None, fragment=None).url
        self._headers = {"user-agent": "spillq", **_basic("authorization", parsed)}
        self._options: dict[str, Any] = {"timeout": timeout, "retries": False, "maxsize": _KEPT_CONNECTIONS}
        if tls:
            self._options["ssl_context"] = tls
        if proxy_url := _proxy_from_environment(parsed) if proxy is True else proxy:
            via = checked_url("the proxy", proxy_url)
            self._options["proxy_url"] = via._replace(auth=None).url
            self._options["proxy_headers"] = _basic("proxy-authorization", via)
        self._pools: dict[int, urllib3.PoolManager] = {}
        self.origin = f"{parsed.scheme}://{parsed.netloc}"  # a path or a query may hold a secret

    def _pool(self) -> urllib3.PoolManager:
        """Connections are per process: a forked child must not talk on its parent's sockets."""
        if (pool := self._pools.get(os.getpid())) is None:
            kind = urllib3.ProxyManager if "proxy_url" in self._options else urllib3.PoolManager
            pool = kind(**self._options)
            self._pools = {os.getpid(): pool}
        return pool

    def post(self, body: bytes, headers: Mapping[str, str]) -> Response:
        """Return the answer, whatever its status, or raise Unavailable. Header names are lower-case."""
        headers = {**self._headers, **headers, "content-length": str(len(body))}
        view = memoryview(body)
        pieces: Any = [view[start : start + _PIECE] for start in range(0, len(body), _PIECE)]
        try:
            answer = self._pool().urlopen(
                "POST", self._url, body=pieces, headers=headers, redirect=False, preload_content=False
            )
        except (HTTPError, OSError) as error:
            slow = isinstance(error, urllib3.exceptions.ReadTimeoutError)
            cause = error.__cause__ if isinstance(error, NewConnectionError) else error
            raise (TimedOut if slow else Unavailable)(scrub(f"{self.origin}: {cause}")) from error
        content = _read(answer)
        if answer.status >= 300:
            content = masked(content, headers.items())
        return Response(answer.status, answer.headers, content)

    def close(self) -> None:
        self._pools = {}  # urllib3 closes a pool's sockets once nothing uses it


def _read(answer: urllib3.BaseHTTPResponse) -> bytes:
    try:
        content = answer.read(MAX_ANSWER_BYTES)
    except (HTTPError, OSError):
        content = b""  # the status has arrived, and it decides
    if not answer.isclosed():  # type: ignore[attr-defined]
        answer.close()
    answer.release_conn()
    return content
