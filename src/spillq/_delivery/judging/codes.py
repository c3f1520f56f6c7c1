"""What the result codes of gRPC, paho-mqtt and confluent-kafka mean, and those of enums in general."""

import re
from enum import Enum
from typing import Any

from spillq._delivery.outcomes import (
    BatchTooLarge,
    DeliveryError,
    Interrupted,
    Rejected,
    TimedOut,
    Unauthorized,
    Unavailable,
    by_name,
    inferred,
)

_GRPC = by_name(
    (Unavailable, "UNAVAILABLE RESOURCE_EXHAUSTED"),
    (TimedOut, "DEADLINE_EXCEEDED"),
    (Unauthorized, "UNAUTHENTICATED PERMISSION_DENIED"),
    (Rejected, "INVALID_ARGUMENT"),
    (DeliveryError, "ALREADY_EXISTS FAILED_PRECONDITION OUT_OF_RANGE"),
)
# As the servers in Go and C, in Java and in Rust say it.
_GRPC_TOO_LARGE = re.compile("larger than max|exceeds maximum size|message length too large")
_MQTT = by_name(
    (Unavailable, "AGAIN NO_CONN CONN_REFUSED TLS QUEUE_SIZE"),
    (Interrupted, "CONN_LOST KEEPALIVE PROTOCOL ERRNO"),
    (Unauthorized, "AUTH ACL_DENIED"),
    (BatchTooLarge, "PAYLOAD_SIZE"),
)
_FROM_PAHO = "Message publish failed", "Message is not queued"  # its exceptions have no class of their own
_KAFKA = by_name(
    (Unavailable, "_ALL_BROKERS_DOWN _TRANSPORT _RESOLVE _SSL _QUEUE_FULL _PURGE_QUEUE _PURGE_INFLIGHT"),
    (Unavailable, "_UNKNOWN_TOPIC _UNKNOWN_PARTITION UNKNOWN_TOPIC_OR_PART THROTTLING_QUOTA_EXCEEDED"),
    (Unavailable, "LEADER_NOT_AVAILABLE NOT_LEADER_FOR_PARTITION NOT_ENOUGH_REPLICAS"),
    (Interrupted, "NETWORK_EXCEPTION NOT_ENOUGH_REPLICAS_AFTER_APPEND KAFKA_STORAGE_ERROR"),
    (TimedOut, "_MSG_TIMED_OUT _TIMED_OUT _TIMED_OUT_QUEUE REQUEST_TIMED_OUT"),
    (Unauthorized, "_AUTHENTICATION SASL_AUTHENTICATION_FAILED"),
    (Unauthorized, "TOPIC_AUTHORIZATION_FAILED CLUSTER_AUTHORIZATION_FAILED"),
    (BatchTooLarge, "MSG_SIZE_TOO_LARGE RECORD_LIST_TOO_LARGE"),
    (Rejected, "INVALID_RECORD INVALID_TIMESTAMP _VALUE_SERIALIZATION _KEY_SERIALIZATION"),
)
_SUCCESS = re.compile(
    r"(.*_)?(NO_?(ERR|ERRORS?|FAILURES?)|ERR(OR)?_(NONE|OK|SUCCESS))"
    r"|OK|SUCCESS(FUL)?|SUCCEEDED|ACCEPTED|CREATED|DELIVERED|DONE|SENT"
)
_FAILURE = re.compile(
    r"FAIL|ERROR|TIME(D_?)?OUT|RETRY|UNAVAILABLE|UNAUTH|UNSUCCESS|REJECT|REFUSED|DENIED|THROTTL"
    r"|(^|_)(ERR|NOT_OK)(_|$)"
)


def package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def names_success(member: Enum) -> bool:
    return bool(_SUCCESS.fullmatch(str(member.name).upper()))


def error_for_enum(member: Enum) -> DeliveryError | None:
    name, package = str(member.name), package_of(member)
    reason = f"send returned {type(member).__name__}.{name}"
    if names_success(member):
        return None
    if package == "grpc":
        return error_for_grpc_code(name, None)
    if package == "paho":
        return inferred(_MQTT.get(name.removeprefix("MQTT_ERR_"), DeliveryError), reason, name)
    return DeliveryError(reason) if _FAILURE.search(name.upper()) else None


def is_grpc_call(value: object) -> bool:
    """gRPC's errors, futures and finished calls are all exceptions, whether or not they failed."""
    return any(base.__name__ == "RpcError" for base in type(value).__mro__) and hasattr(value, "code")


def error_for_grpc_call(call: Any) -> DeliveryError | None:
    if hasattr(call, "done") and not call.done():  # `code()` would wait
        return Unavailable("send returned a gRPC call that nobody waited for")
    name = call.code().name
    return (
        None
        if name == "OK"
        else error_for_grpc_code(name, call.details() if hasattr(call, "details") else None)
    )


def error_for_grpc_code(name: str, details: str | None) -> DeliveryError:
    too_large = name in ("RESOURCE_EXHAUSTED", "OUT_OF_RANGE") and _GRPC_TOO_LARGE.search(details or "")
    kind = BatchTooLarge if too_large else _GRPC.get(name, Interrupted)
    reason = f"gRPC {name}: {details}" if details and kind is not Rejected else f"gRPC {name}"
    return inferred(kind, reason, name, details)


def error_for_mqtt_message(message: Any) -> DeliveryError | None:
    if message.rc:
        return error_for_enum(message.rc) if isinstance(message.rc, Enum) else Unavailable(f"rc {message.rc}")
    return (
        None if message.is_published() else Unavailable("send returned an MQTT message that is not published")
    )


def error_for_kafka(error: Any) -> DeliveryError | None:
    if not error:
        return None
    name = error.name()
    kind = _KAFKA.get(name, Interrupted if error.retriable() else DeliveryError)
    return inferred(kind, f"Kafka {name}: {error.str()}", name, error.str())


def error_for_coded_exception(error: BaseException) -> DeliveryError | None:
    if is_grpc_call(error):
        return error_for_grpc_call(error)
    if error.args and type(error.args[0]).__name__ == "KafkaError" and hasattr(error.args[0], "retriable"):
        return error_for_kafka(error.args[0])
    if type(error) in (RuntimeError, ValueError) and str(error).startswith(_FROM_PAHO):
        return Unavailable(str(error))
    return None
