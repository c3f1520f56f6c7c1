"""Where a `send` delivers, as far as can be told. Only digests of it are ever stored."""

import hashlib
import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

from msgspec import Struct

_URL = re.compile(r"[a-z][a-z0-9+.-]*://\S+", re.IGNORECASE)
_SECRET = re.compile(r"(?i)^(u|p|user(name)?|code)$|key|token|secret|pass|pwd|auth|sig|credential|cookie")
_TENANT = re.compile(r"(?i)tenant|org|account|project|dataset|workspace")
_PORTS = {"http": ":80", "https": ":443"}


class Destination(Struct, frozen=True):
    """A name that the user gave, or else the URLs that a sender holds, or else its function's name."""

    name: str = ""
    url: str = ""
    function: str = ""
    # These two can change with a deploy, so only one process compares them, and they are never stored.
    credentials: int | None = None
    code: int | None = None

    @classmethod
    def at(cls, url: str, headers: Mapping[str, str]) -> Self:
        secrets = {(name, value) for name, value in headers.items() if _SECRET.search(name)}
        tenants = sorted(it for it in headers.items() if _TENANT.search(it[0]) and it not in secrets)
        parts = urlsplit(url)
        secrets |= {pair for pair in parse_qsl(parts.query) if _SECRET.search(pair[0])}
        credentials = hash((*sorted(secrets), parts.username, parts.password))
        return cls(url=_digest((_without_secrets(url), tenants)), credentials=credentials)

    @classmethod
    def of(cls, send: object, name: str | None = None) -> Destination:
        if name:
            return cls(name=_digest(name))
        if isinstance(own := inspect.getattr_static(send, "destination", None), Destination):
            return own
        held: list[object] = []
        while isinstance(send, partial):
            held += (*send.args, *send.keywords.values())
            send = send.func
        function = getattr(send, "__func__", send)
        if inspect.isfunction(function):
            function = inspect.unwrap(function)
        elif not inspect.isroutine(function):
            function = type(send)
        urls = sorted(set(filter(None, map(_url_in, (*held, *_held_by(send, function))))))
        url = _digest(urls) if len(urls) > 1 else "".join(urls)
        code = getattr(function, "__code__", None)
        label = _digest(getattr(function, "__qualname__", ""))
        return cls(url=url, function=label, code=code and hash((code, code.co_firstlineno)))

    @property
    def label(self) -> str:
        """All that is stored."""
        return f"{self.name}-{self.url}-{self.function}"

    @classmethod
    def from_label(cls, label: str) -> Self:
        name, url, function = label.split("-")
        return cls(name, url, function)

    def differs_from(self, other: Destination) -> bool:
        if self.name or other.name:  # naming one is how a deploy says that only the URL has changed
            return bool(self.name and other.name and self.name != other.name)
        if self.url and other.url:
            return self.url != other.url or _differ(self.credentials, other.credentials)
        return self.function != other.function or _differ(self.code, other.code)


def _differ(one: int | None, other: int | None) -> bool:
    return None not in (one, other) and one != other


def _held_by(send: object, function: Any) -> Iterator[object]:
    """The attributes of its object, and the variables that its code uses."""
    yield from list(getattr(getattr(send, "__self__", send), "__dict__", {}).values())
    if inspect.isfunction(function):
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        yield from (function.__globals__.get(name) for name in function.__code__.co_names)
        yield from function.__code__.co_consts
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is not assigned yet
                yield cell.cell_contents


def _url_in(value: Any) -> str:
    if type(base := inspect.getattr_static(value, "_base_url", None)).__module__.startswith(
        ("httpx", "yarl")
    ):
        value = str(base)  # of an httpx or aiohttp client
    if type(value) is str and _URL.fullmatch(value):
        with suppress(ValueError):
            return Destination.at(value, {}).url
    own = inspect.getattr_static(value, "destination", None)  # static, so that no code of the user's runs
    return own.url if type(own) is Destination else ""


def _without_secrets(url: str) -> object:
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2].lower().removesuffix(_PORTS.get(parts.scheme, ""))
    query = sorted(pair for pair in parse_qsl(parts.query) if not _SECRET.search(pair[0]))
    return parts.scheme, host, parts.path.rstrip("/"), query


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
