"""OTLP over gRPC."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from grpc import StatusCode

from spillq import BatchTooLarge, ConfigError, DeliveryError, Unauthorized, Unavailable
from spillq._delivery.judging.codes import error_for_grpc_code
from spillq._delivery.outcomes import TimedOut, as_hint, inferred
from spillq.http._endpoint import tls_context
from spillq.http._headers import masked_text
from spillq.otel._options import Options, from_variables

_RETRYABLE = {
    StatusCode.CANCELLED,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.ABORTED,
    StatusCode.OUT_OF_RANGE,
    StatusCode.UNAVAILABLE,
    StatusCode.DATA_LOSS,
    StatusCode.RESOURCE_EXHAUSTED,  # the Collector's memory limiter sends it with no RetryInfo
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
_METADATA_NAME, _METADATA_VALUE = re.compile(r"[0-9a-z_.-]+"), re.compile(r"[ -~]*")
_BYTES_PER_TIMEOUT = 1 << 20  # a call has one deadline, which has to allow for a slow link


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
        self._metadata = _checked_metadata(options.headers)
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
            timeout = self._options.timeout and self._options.timeout * (
                1 + len(request) / _BYTES_PER_TIMEOUT
            )
            answer: bytes = call(request, timeout=timeout, metadata=self._metadata)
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
        general = error_for_grpc_code(*said)
        is_throttled = code is StatusCode.RESOURCE_EXHAUSTED and delay is not None
        if is_throttled or (code in self._retryable and not isinstance(general, BatchTooLarge)):
            is_slow = code is StatusCode.DEADLINE_EXCEEDED and delay is None
            outage = (TimedOut if is_slow else Unavailable)(f"{reason}: {details}", delay)
            outage.status, outage.problem = said
            return outage if _NO_CONNECTION.search(details) else as_hint(outage)
        if code in _SETUP_FAULTS:
            return inferred(Unauthorized, f"{reason}: check the endpoint and the credentials", *said)
        if code in (StatusCode.INTERNAL, StatusCode.UNKNOWN):  # as HTTP's 500
            return inferred(DeliveryError, f"{reason}: {details}", *said)
        return as_hint(general)

    def close(self) -> None:
        if link := self._links.pop(os.getpid(), None):
            link.channel.close()


def _checked_metadata(headers: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    """gRPC would refuse every call, with a status that looks like the receiver's."""
    for name, value in headers.items():
        if not _METADATA_NAME.fullmatch(name):
            raise ConfigError(f"gRPC cannot send the header {name}: a name may have letters, digits and _.-")
        if not (name.endswith("-bin") or _METADATA_VALUE.fullmatch(value)):
            raise ConfigError(f"gRPC cannot send the header {name}: its value must be printable ASCII")
    return tuple(headers.items())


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
    return from_variables([_CODES_VARIABLE], _codes, _RETRYABLE)


def _codes(text: str) -> set[Any]:
    try:
        return {StatusCode[name] for name in text.upper().replace(",", " ").split()} or _RETRYABLE
    except KeyError:
        raise ValueError("expected names like UNAVAILABLE") from None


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
