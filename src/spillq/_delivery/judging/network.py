"""What the errors of network clients mean, by the package and the name of their classes."""

import errno
from traceback import walk_tb

from spillq._delivery.outcomes import (
    DeliveryError,
    Interrupted,
    Rejected,
    TimedOut,
    Unauthorized,
    Unavailable,
    by_name,
    inferred,
)
from spillq._delivery.scrubbing import describe

_BY_CLASS = {
    "builtins": by_name(
        (Unavailable, "ConnectionError"),
        (Interrupted, "ConnectionResetError ConnectionAbortedError BrokenPipeError"),
        (TimedOut, "TimeoutError"),
    ),
    "socket": by_name((Unavailable, "gaierror herror")),
    "ssl": by_name((Unavailable, "SSLError"), (Interrupted, "SSLEOFError SSLZeroReturnError")),
    "http": by_name((Interrupted, "BadStatusLine IncompleteRead ImproperConnectionState")),
    "urllib": by_name((Unavailable, "URLError")),
    "asyncio": by_name((Interrupted, "IncompleteReadError")),
    "smtplib": by_name((Unavailable, "SMTPConnectError"), (Interrupted, "SMTPServerDisconnected")),
    "requests": by_name(
        (Unavailable, "ConnectionError ConnectTimeout ProxyError TooManyRedirects"),
        (Interrupted, "ChunkedEncodingError RetryError"),
        (TimedOut, "Timeout"),
    ),
    "httpx": by_name(
        (Unavailable, "ConnectError ConnectTimeout PoolTimeout ProxyError TooManyRedirects"),
        (Interrupted, "NetworkError RemoteProtocolError"),
        (TimedOut, "TimeoutException"),
    ),
    "urllib3": by_name(
        (Unavailable, "PoolError MaxRetryError ConnectTimeoutError SSLError ProxyError"),
        (Interrupted, "ProtocolError"),
        (TimedOut, "TimeoutError"),
    ),
    "aiohttp": by_name(
        (Unavailable, "ClientConnectorError ConnectionTimeoutError ServerFingerprintMismatch"),
        (Unavailable, "TooManyRedirects"),
        (Interrupted, "ClientConnectionError ClientPayloadError HttpProcessingError"),
        (TimedOut, "ServerTimeoutError"),
    ),
    "botocore": by_name(
        (Unavailable, "ConnectionError"),
        (Interrupted, "HTTPClientError IncompleteReadError"),
        (TimedOut, "ReadTimeoutError"),
        (Unauthorized, "NoCredentialsError PartialCredentialsError CredentialRetrievalError"),
        (Unauthorized, "TokenRetrievalError UnauthorizedSSOTokenError"),
        (Rejected, "ParamValidationError"),
    ),
    "elastic_transport": by_name(
        (Unavailable, "ConnectionError SniffingError"), (TimedOut, "ConnectionTimeout")
    ),
}
# One class for failures of every phase. The error that it wraps says which.
_WRAPPERS = {
    ("elastic_transport", "ConnectionError"),
    ("elastic_transport", "ConnectionTimeout"),
    ("requests", "ConnectionError"),
    ("urllib", "URLError"),
    ("urllib3", "MaxRetryError"),
}
_NETWORK_DOWN = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.EADDRNOTAVAIL}
_CONNECTING = {"connect", "create_connection", "open_connection", "do_handshake"}
_MOST_WRAPPERS = 4


def error_for_class(error: BaseException) -> DeliveryError | None:
    kind = _kind_of(error, _MOST_WRAPPERS)
    if kind is Rejected:  # its text quotes the payload
        return inferred(kind, type(error).__name__, None, str(error))
    return inferred(kind, describe(error)) if kind else None


def _kind_of(error: BaseException, depth: int) -> type[DeliveryError] | None:
    for base in type(error).__mro__:
        package, name = base.__module__.partition(".")[0], base.__name__
        if kind := _BY_CLASS.get(package, {}).get(name):
            if (package, name) in _WRAPPERS and depth and (inner := _wrapped_by(error)):
                return _kind_of(inner, depth - 1) or kind
            return Unavailable if kind in (TimedOut, Interrupted) and _was_connecting(error) else kind
    return Unavailable if isinstance(error, OSError) and error.errno in _NETWORK_DOWN else None


def _wrapped_by(error: BaseException) -> BaseException | None:
    candidates = getattr(error, "reason", None), *error.args, error.__cause__, error.__context__
    return next((inner for inner in candidates if isinstance(inner, BaseException)), None)


def _was_connecting(error: BaseException) -> bool:
    """A socket raises the same errors in every phase, and urllib3 calls a slow handshake a slow read."""
    tracebacks = error.__traceback__, error.__cause__ and error.__cause__.__traceback__
    return any(frame.f_code.co_name in _CONNECTING for it in tracebacks for frame, _ in walk_tb(it or None))
