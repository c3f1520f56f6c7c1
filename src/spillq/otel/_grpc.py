"""OTLP over gRPC."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from grpc import StatusCode

from spillq import BatchTooLarge, ConfigError, DeliveryError, Rejected, Unauthorized, Unavailable
from spillq._delivery.outcomes import TimedOut, as_hint, inferred
from spillq.http._endpoint import tls_context
from spillq.http._headers import masked_text
from spillq.otel._options import Options

_RETRYABLE = {
    StatusCode.CANCELLED,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.ABORTED,
    StatusCode.OUT_OF_RANGE,
    StatusCode.UNAVAILABLE,
    StatusCode.DATA_LOSS,
}
_SETUP_FAULTS = {
    StatusCode.UNAUTHENTICATED,
    StatusCode.PERMISSION_DENIED,
    StatusCode.NOT_FOUND,
    StatusCode.UNIMPLEMENTED,
}
_COMPRESSIONS = {None: None, "gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
_CODES_VARIABLE = "OTEL_PYTHON_EXPORTER_OTLP_GRPC_RETRYABLE_ERROR_CODES"
_NO_CONNECTION = re.compile(r"(?i)failed to connect|resolution failed|errors? resolving")


class _Link:
    """A channel and its calls. Closing it would cancel them, so the last one closes a stale channel."""

    def __init__(self, channel: Any) -> None:
        self.channel = channel
        self.calls: set[object] = set()
        self.is_stale = False


class GrpcTransport:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._method = f"/opentelemetry.proto.collector.{options.signal.service}/Export"
        self._metadata = tuple(options.headers.items())
        self._retryable = _retryable_codes(options)
        url = urlsplit(options.endpoint)
        is_url = url.scheme in ("http", "https", "grpc", "grpcs", "tls") and url.netloc
        self._target = url.netloc.rpartition("@")[2] if is_url else options.endpoint
        self._is_secure = not _is_insecure(options, url.scheme)
        if self._is_secure:
            _credentials(options)
        self._channel_options = {
            "grpc.primary_user_agent": "spillq",
            "grpc.use_local_subchannel_pool": 1,  # or a new channel would inherit the old one's back-off
            **dict(options.given.channel_options or ()),
        }
        # By process, and made on first use. A parent's stays here untouched: closing it in a child can hang.
        self._links: dict[int, _Link] = {}

    def _link(self) -> _Link:
        if (link := self._links.get(os.getpid())) is None or link.is_stale:
            settings = list(self._channel_options.items()), _COMPRESSIONS[self._options.compression]
            if not self._is_secure:
                channel = grpc.insecure_channel(self._target, *settings)
            else:
                try:
                    channel = grpc.secure_channel(self._target, _credentials(self._options), *settings)
                except (ConfigError, OSError) as error:  # as while a certificate is being replaced
                    raise Unavailable(error) from None
            link = self._links[os.getpid()] = _Link(channel)
        return link

    def send(self, request: bytes) -> bytes:
        """Return the body of a successful answer, or raise a DeliveryError."""
        link, token = self._link(), object()
        link.calls.add(token)
        try:
            call = link.channel.unary_unary(self._method)
            answer: bytes = call(request, timeout=self._options.timeout, metadata=self._metadata)
        except grpc.RpcError as error:
            # gRPC would keep its peer and its certificates, and wait up to two minutes to reconnect.
            link.is_stale = True
            raise self._verdict(error) from None
        finally:
            link.calls.discard(token)
            if link.is_stale and not link.calls:
                link.channel.close()
        return answer

    def _verdict(self, error: Any) -> DeliveryError:
        code, delay = error.code(), _retry_delay(error)
        details = masked_text(error.details() or "", self._metadata)
        reason, said = f"gRPC {code.name}", (code.name, details)
        if code in self._retryable or (code is StatusCode.RESOURCE_EXHAUSTED and delay is not None):
            is_slow = code is StatusCode.DEADLINE_EXCEEDED and delay is None
            outage = (TimedOut if is_slow else Unavailable)(f"{reason}: {details}", delay)
            outage.status, outage.problem = said
            is_throttled = code is StatusCode.RESOURCE_EXHAUSTED
            return outage if is_throttled or _NO_CONNECTION.search(details) else as_hint(outage)
        if code in _SETUP_FAULTS:
            return inferred(Unauthorized, f"{reason}: check the endpoint and the credentials", *said)
        if code is StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
            return inferred(BatchTooLarge, f"{reason}: {details}", *said)
        return inferred(Rejected, reason, *said)

    def close(self) -> None:
        if link := self._links.pop(os.getpid(), None):
            link.channel.close()


def _is_insecure(options: Options, scheme: str) -> bool:
    if scheme in ("https", "grpcs", "tls"):
        return False
    if options.given.insecure is not None:
        return options.given.insecure
    variable = options.variable("INSECURE")
    return variable.lower() == "true" if variable else scheme == "http"


def _credentials(options: Options) -> Any:
    if credentials := options.given.credentials or options.provided_credentials():
        return credentials
    files = options.ca_file, options.key_file, options.certificate_file
    if any(files):  # gRPC would take a bad file, and then fail every handshake
        tls_context(options.ca_file, options.certificate_file, options.key_file)
    return grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in files))


def _retryable_codes(options: Options) -> set[Any]:
    if options.given.retryable_error_codes:
        return set(options.given.retryable_error_codes)
    names = os.environ.get(_CODES_VARIABLE, "").upper().replace(",", " ").split()
    try:
        return {StatusCode[name] for name in names} or _RETRYABLE
    except KeyError as error:
        raise ConfigError(f"{_CODES_VARIABLE} cannot hold {error}: expected names like UNAVAILABLE") from None


def _retry_delay(error: Any) -> float | None:
    """RetryInfo comes among the status's details, or from some servers in a trailer of its own."""
    trailers, info = dict(error.trailing_metadata() or ()), RetryInfo()
    with suppress(DecodeError):
        if (own := trailers.get("google.rpc.retryinfo-bin")) is not None:
            info.ParseFromString(own)
        elif not any(
            detail.Unpack(info)
            for detail in Status.FromString(trailers.get("grpc-status-details-bin", b"")).details
        ):
            return None
        return float(info.retry_delay.seconds + info.retry_delay.nanos / 1e9)
    return None
