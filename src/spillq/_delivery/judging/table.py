"""The one table for what `send` returns or raises. Clients are known by their shape, and none is imported."""

from collections.abc import Awaitable, Mapping
from concurrent.futures import Future
from enum import Enum
from http import HTTPStatus
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from spillq._delivery.judging import codes, elasticsearch
from spillq._delivery.judging.aws import error_for_aws
from spillq._delivery.judging.dbapi import error_for_database
from spillq._delivery.judging.items import FailedItems
from spillq._delivery.judging.network import error_for_class
from spillq._delivery.judging.responses import error_for_response, status_in
from spillq._delivery.outcomes import DeliveryError, Unavailable, error_for_status
from spillq._delivery.scrubbing import describe

_MOST_CAUSES = 8
_MOST_PLACES = 4  # of a tuple, whose numbers are told apart
_PLAIN = str, bytes, bytearray, float, set, frozenset


class Reading:
    """One look at an outcome. It notes what only the sender's history can decide, for the caller."""

    def __init__(self, now: float, entries: int | None) -> None:
        self._now = now
        self._entries = entries
        self.numbers: dict[int, list[int]] = {}
        self.unknown: type | None = None

    def error_in(self, value: Any, place: int = 0) -> DeliveryError | None:
        if value is None or value is True or (isinstance(value, _PLAIN) and not isinstance(value, Enum)):
            return None
        if value is False or value is NotImplemented:
            return DeliveryError(f"send returned {value}")
        if isinstance(value, Enum):
            return self._of_enum(value, place)
        if isinstance(value, int):
            self.numbers.setdefault(place, []).append(value)
            return None
        if isinstance(value, BaseException):
            return codes.error_for_grpc_call(value) if codes.is_grpc_call(value) else self._of_chain(value)
        if isinstance(value, Future) and value.done() and not value.cancelled():
            return self.error_in(value.exception() or value.result(), place)
        if isinstance(value, Future | Awaitable | GeneratorType | AsyncGeneratorType | map | filter):
            if isinstance(value, CoroutineType):
                value.close()
            return Unavailable(f"send returned a {type(value).__name__} that nobody waited for")
        if isinstance(value, list | tuple):
            return self._of_sequence(value)
        if isinstance(value, Mapping) and status_in(value) is None:
            return error_for_aws(value, self._now) or elasticsearch.error_for_bulk(value)
        return self._of_object(value)

    def _of_enum(self, member: Enum, place: int) -> DeliveryError | None:
        if isinstance(member, HTTPStatus) or codes.package_of(member) == "httpx":
            return error_for_status(member.value)
        error = codes.error_for_enum(member)
        if error is None and not codes.names_success(member):
            self.unknown = type(member)
            if isinstance(member, int):
                self.numbers.setdefault(place, []).append(int(member))
        return error

    def _of_sequence(self, values: list[Any] | tuple[Any, ...]) -> DeliveryError | None:
        """An answer for each request, or a response with its body. Nothing says that it is one per entry."""
        if isinstance(values, tuple) and elasticsearch.is_from_helpers(values, self._entries):
            return elasticsearch.error_for_helpers(values)
        for index, value in enumerate(values):
            if not isinstance(value, list | tuple):
                error = self.error_in(value, min(index, _MOST_PLACES) if isinstance(values, tuple) else 0)
            elif isinstance(value, tuple) and elasticsearch.is_from_helpers(value, None):
                error = elasticsearch.error_for_helpers(value)
            else:
                continue
            if error:
                return error.overall if isinstance(error, FailedItems) and len(values) > 1 else error
        return None

    def _of_object(self, value: Any) -> DeliveryError | None:
        match codes.package_of(value), type(value).__name__:
            case "paho", "MQTTMessageInfo":
                return codes.error_for_mqtt_message(value)
            case "confluent_kafka" | "cimpl", "KafkaError":
                return codes.error_for_kafka(value)
            case "confluent_kafka" | "cimpl", "Message":
                return codes.error_for_kafka(value.error())
        if isinstance(code := getattr(value, "returncode", None), int):
            return DeliveryError(f"send returned the exit status {code}") if code else None
        if status_in(value) is not None:
            return error_for_response(value, self._now)
        if not hasattr(value, "rowcount"):  # a cursor, whose driver raises its failures
            self.unknown = type(value)
        return None

    def _of_chain(self, outermost: BaseException) -> DeliveryError:
        cause: BaseException | None = outermost
        for _ in range(_MOST_CAUSES):
            if cause is None:
                break
            if error := self._of_exception(cause):
                # An exception has cut the send short, so not even the items that passed are known to be all.
                return error.overall if isinstance(error, FailedItems) else error
            cause = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause.__cause__
        return DeliveryError(describe(outermost))

    def _of_exception(self, error: BaseException) -> DeliveryError | None:
        if isinstance(error, DeliveryError):
            return error
        if codes.package_of(error) == "aiohttp" and codes.package_of(error.__cause__) == "aiohttp":
            return error_for_class(error) or error_for_class(error.__cause__ or error)  # it makes up a 400
        response, now = getattr(error, "response", None), self._now
        # InfluxDB's error has the headers, and its response has none.
        holders = (error, response) if hasattr(error, "retry_after") else (response, error)
        return (
            error_for_aws(response, now)
            or error_for_response(holders[0], now)
            or error_for_response(holders[1], now)
            or codes.error_for_coded_exception(error)
            or elasticsearch.error_for_bulk_index_error(error)
            or error_for_database(error)
            or error_for_class(error)
        )
