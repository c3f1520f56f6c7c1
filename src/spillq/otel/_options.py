"""The stock exporters' arguments and variables, read as they read them."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from importlib.metadata import entry_points
from typing import Any, Literal

from msgspec import Struct
from opentelemetry.util.re import parse_env_headers

from spillq import ConfigError
from spillq._settings import PathLike, above_zero, checked, one_of
from spillq._units import parse_duration
from spillq.http._endpoint import Compression
from spillq.http._headers import checked_headers
from spillq.otel._signals import Signal

logger = logging.getLogger("spillq")

ProtocolName = Literal["http/protobuf", "grpc"]
Headers = Mapping[str, str] | Iterable[tuple[str, str]] | str

PREFIX = "OTEL_EXPORTER_OTLP_"
_TIMEOUT, _LONGEST_TIMEOUT = 10.0, 120.0
_MILLISECONDS_FROM = 1000
_COMPRESSIONS: dict[str, Compression | None] = {
    "none": None,
    "nocompression": None,
    "gzip": "gzip",
    "deflate": "deflate",
}


class Connection(Struct, kw_only=True):
    """How to reach the receiver. None of it is ever stored."""

    endpoint: str | None = None
    protocol: str | None = None
    headers: Headers | None = None
    timeout: float | None = None
    compression: Any = None
    certificate_file: PathLike | None = None
    client_key_file: PathLike | None = None
    client_certificate_file: PathLike | None = None
    session: Any = None
    insecure: bool | None = None
    credentials: Any = None
    channel_options: Iterable[tuple[str, Any]] | None = None
    retryable_error_codes: Iterable[Any] | None = None

    def __repr__(self) -> str:
        return "<Connection>"


class Options:
    """An argument beats the signal's variable, which beats the general one."""

    def __init__(self, signal: Signal, given: Connection) -> None:
        self.signal, self.given = signal, given
        self.protocol = self._protocol()
        self.headers = parse_env_headers(self.variable("HEADERS") or "", liberal=True)
        if isinstance(given.headers, str):
            self.headers = {**self.headers, **parse_env_headers(given.headers, liberal=True)}
        elif given.headers:
            self.headers = {**self.headers, **dict(given.headers)}
        self.headers = checked_headers(self.headers)
        self.timeout: float | None = None
        if not given.timeout:
            self.timeout = self.parsed("TIMEOUT", _timeout, _TIMEOUT)
        elif given.timeout not in (math.inf, "inf"):
            self.timeout = checked("timeout", given.timeout, above_zero(parse_duration))
        if given.compression is None:
            self.compression = self.parsed("COMPRESSION", _compression, None)
        else:
            self.compression = checked("compression", given.compression, _compression)
        self.ca_file = given.certificate_file or self.variable("CERTIFICATE")
        self.key_file = given.client_key_file or self.variable("CLIENT_KEY")
        self.certificate_file = given.client_certificate_file or self.variable("CLIENT_CERTIFICATE")

    def variable(self, name: str) -> str | None:
        return self._own_variable(name) or os.environ.get(PREFIX + name, "").strip() or None

    def parsed[T](self, name: str, parse: Callable[[str], T], default: T) -> T:
        return from_variables((self._own_name(name), PREFIX + name), parse, default)

    def _own_variable(self, name: str) -> str | None:
        return os.environ.get(self._own_name(name), "").strip() or None

    def _own_name(self, name: str) -> str:
        return f"{PREFIX}{self.signal.name.upper()}_{name}"

    def _protocol(self) -> str:
        """The stock exporters are one class for each protocol, so their arguments may say which is meant."""
        given = self.given
        grpc_only = (given.insecure, given.credentials, given.channel_options, given.retryable_error_codes)
        protocol = given.protocol
        if not protocol and any(value is not None for value in grpc_only):
            protocol = "grpc"
        if not protocol and (given.session or str(given.endpoint).endswith(f"/v1/{self.signal.name}")):
            protocol = "http/protobuf"
        if not protocol:
            endpoint = given.endpoint or self.variable("ENDPOINT") or ""
            by_port = "grpc" if endpoint.rstrip("/").endswith(":4317") else "http/protobuf"
            protocol = self.parsed("PROTOCOL", _protocol, by_port)
        checked("protocol", protocol, one_of(ProtocolName))
        return protocol

    @property
    def endpoint(self) -> str:
        if endpoint := self.given.endpoint or self._own_variable("ENDPOINT"):
            return endpoint
        if self.protocol == "grpc":
            return self.variable("ENDPOINT") or "http://localhost:4317"
        base = self.variable("ENDPOINT") or "http://localhost:4318"
        return f"{base.removesuffix('/')}/v1/{self.signal.name}"

    def provided_credentials(self) -> Any:
        """The session or the channel credentials of the provider that a variable names."""
        stem = f"OTEL_PYTHON_EXPORTER_OTLP_{'GRPC' if self.protocol == 'grpc' else 'HTTP'}_"
        for signal in ("", f"{self.signal.name.upper()}_"):
            if name := os.environ.get(variable := f"{stem}{signal}CREDENTIAL_PROVIDER"):
                for entry in entry_points(group="opentelemetry_otlp_credential_provider", name=name):
                    return entry.load()()
                raise ConfigError(f"{variable} cannot be {name!r}: no such provider is installed")
        return None


def from_variables[T](variables: Iterable[str], parse: Callable[[str], T], default: T) -> T:
    """The first that is set, in any letter case. As the specification says, an unknown value is ignored."""
    for variable in variables:
        if text := os.environ.get(variable, "").strip():
            try:
                return parse(text.lower())
            except ValueError as error:
                logger.warning("%s cannot be %r, and is ignored: %s", variable, text, error)
    return default


def _protocol(text: str) -> str:
    if text == "http/json":  # the general variable may say gRPC, which this endpoint does not speak
        logger.warning("http/json is not supported, so http/protobuf is used")
        return "http/protobuf"
    return str(one_of(ProtocolName)(text))


def _timeout(text: str) -> float:
    """The specification counts milliseconds, and the Python SDK seconds. Zero means no limit."""
    with suppress(ValueError):
        if (number := float(text)) >= _MILLISECONDS_FROM:
            return min(number / 1000, _LONGEST_TIMEOUT)
    return min(parse_duration(text) or math.inf, _LONGEST_TIMEOUT)


def _compression(value: object) -> Compression | None:
    name = str(getattr(value, "name", value)).lower()  # each stock exporter has an enum of its own
    if name not in _COMPRESSIONS:
        raise ValueError("expected gzip, deflate or none")
    return _COMPRESSIONS[name]
