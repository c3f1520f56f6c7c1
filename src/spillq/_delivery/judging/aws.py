"""What an answer from AWS means for a batch. It is read as a plain mapping, without botocore."""

from collections.abc import Mapping, Sequence
from typing import Any

from spillq._buffer import LeaseBase
from spillq._delivery.judging.items import FailedItems, Naming
from spillq._delivery.outcomes import (
    BatchTooLarge,
    DeliveryError,
    Interrupted,
    Rejected,
    TimedOut,
    Unauthorized,
    Unavailable,
    by_name,
    error_for_status,
    inferred,
    reworded,
)

Answer = Mapping[str, Any]

# AWS answers 400 to throttling, bad credentials and missing resources alike, so its codes decide.
_BY_CODE = by_name(
    (Unavailable, "ProvisionedThroughputExceeded RequestLimitExceeded LimitExceeded TooManyRequests"),
    (Unavailable, "SlowDown BandwidthLimitExceeded PriorRequestNotComplete ServiceUnavailable"),
    (Unavailable, "ResourceNotFound NonExistentQueue QueueDoesNotExist"),
    (Interrupted, "InternalFailure InternalError InternalServerError Internal TransactionConflict"),
    (TimedOut, "RequestTimeout"),
    (Unauthorized, "AccessDenied ExpiredToken UnrecognizedClient InvalidClientTokenId InvalidToken"),
    (Unauthorized, "InvalidSignature IncompleteSignature RequestExpired TokenRefreshRequired"),
    (BatchTooLarge, "EntityTooLarge RequestEntityTooLarge BatchRequestTooLong"),
    (BatchTooLarge, "TooManyEntriesInBatchRequest"),
    (Rejected, "Validation ValidationError Serialization InvalidMessageContents InvalidParameter"),
    (Rejected, "InvalidParameterValue InvalidArgument InvalidRequest MalformedDetail RejectedRecords"),
    (Rejected, "TimestampOutOfRange ConditionalCheckFailed DuplicateItem"),
    (Rejected, "InvalidTraceId InvalidId InvalidSegment MissingTraceId ParseError"),
)
# Lists with a result for each item in order: Kinesis, Firehose, EventBridge and DynamoDB's statements.
_RESULTS = "Records", "RequestResponses", "Entries", "Responses"
# Lists of only the failed items: their name, an item's id there, and its id in the request.
_FAILURES = (
    ("UnprocessedTraceSegments", "Id", "id"),
    ("errorEntries", "entryId", "entryId"),
    ("BatchPutMessageErrorEntries", "messageId", "messageId"),
)
_SIGNS_OF_FAILURE = "FailedRecordCount", "FailedPutCount", "FailedEntryCount", "Failed", "UnprocessedItems"


def error_for_aws(answer: object, now: float) -> DeliveryError | None:
    if not isinstance(answer, Mapping):
        return None
    details, metadata = answer.get("Error"), answer.get("ResponseMetadata")
    code = details.get("Code") if isinstance(details, Mapping) else None
    if not code and not isinstance(metadata, Mapping):
        return None
    status = (metadata or {}).get("HTTPStatusCode") or (400 if code else 200)
    if not code:
        return error_for_status(status) or _of_success(answer)
    retry_after = (metadata or {}).get("HTTPHeaders", {}).get("retry-after")
    by_status = error_for_status(503 if status == 400 else status, retry_after=retry_after, now=now)
    reason, kind = f"{code} (HTTP {status})", _kind_of(code)
    delay = getattr(by_status, "retry_after", None)
    if delay is not None and (kind is None or issubclass(kind, Unavailable)):
        return Unavailable(reason, delay)
    if kind is None and by_status and status != 400:
        return reworded(by_status, reason, details)
    return inferred(kind or DeliveryError, reason, status, details)


def _kind_of(code: object) -> type[DeliveryError] | None:
    name = str(code).rpartition(".")[2].removesuffix("Exception")
    return Unavailable if "throttl" in name.lower() else _BY_CODE.get(name)


def _of_success(answer: Answer) -> DeliveryError | None:
    """Many operations answer 200, and say in the body what failed."""
    if found := _of_results(answer) or _of_failures(answer) or _of_messages(answer):
        return found
    if info := answer.get("rejectedLogEventsInfo"):
        return _RejectedLogEvents(info)
    if answer.get("FunctionError"):
        return DeliveryError(f"the Lambda function failed: {answer['FunctionError']}")
    if any(answer.get(name) for name in _SIGNS_OF_FAILURE):
        return DeliveryError("AWS took only a part of the batch")
    return None


def _error_for_item(item: Answer) -> DeliveryError:
    if parts := item.get("errors"):  # an IoT entry has an error for each kind of failure among its values
        error = FailedItems(dict(enumerate(map(_error_for_item, parts)))).overall
        error.problem = dict(item)
        return error
    code = item.get("ErrorCode") or item.get("Code") or item.get("errorCode") or "the item failed"
    kind = _kind_of(code) or (Rejected if item.get("SenderFault") else DeliveryError)
    return inferred(Rejected if kind is BatchTooLarge else kind, str(code), str(code), dict(item))


def _of_results(answer: Answer) -> FailedItems | None:
    for name in _RESULTS:
        if isinstance(results := answer.get(name), list):
            errors = {
                index: _error_for_item(result.get("Error") or result)
                for index, result in enumerate(results)
                if isinstance(result, Mapping) and (result.get("ErrorCode") or result.get("Error"))
            }
            if errors:
                return FailedItems(errors, Naming(len(results), in_order=True))
    return None


def _of_failures(answer: Answer) -> FailedItems | None:
    for name, id_in_answer, id_in_request in _FAILURES:
        if failed := dict(enumerate(answer.get(name) or ())):
            ids = {number: item.get(id_in_answer) for number, item in failed.items()}
            errors = {number: _error_for_item(item) for number, item in failed.items()}
            return FailedItems(errors, Naming(None, ids, id_in_request))
    return None


def _of_messages(answer: Answer) -> FailedItems | None:
    """SQS and SNS list the failed and the successful apart, under ids that the sender chose."""
    if not (failed := answer.get("Failed")) or not isinstance(failed, list):
        return None
    ids = [item.get("Id") for item in (*failed, *answer.get("Successful", ()))]
    numberings = ([str(start + index) for index in range(len(ids))] for start in (0, 1))
    counted = next((numbering for numbering in numberings if set(numbering) == set(ids)), None)
    errors = {(counted or ids).index(item.get("Id")): _error_for_item(item) for item in failed}
    return FailedItems(errors, Naming(len(ids), dict(enumerate(counted or ids)), "Id", bool(counted)))


class _RejectedLogEvents(FailedItems):
    """CloudWatch Logs names two ranges of a request that is sorted by time, and does not give its length."""

    def __init__(self, info: Answer) -> None:
        self._info = dict(info)
        super().__init__({0: self._refusal("too old or too new")})

    def _refusal(self, why: str) -> DeliveryError:
        return inferred(Rejected, f"the log event is {why}", None, self._info)

    def locate(self, batch: LeaseBase[Any]) -> dict[int, DeliveryError] | None:
        events, info = [entry.payload for entry in batch.entries], self._info
        old = max(info.get("tooOldLogEventEndIndex", 0), info.get("expiredLogEventEndIndex", 0))
        new = info.get("tooNewLogEventStartIndex", len(events))
        if batch.unsettled < len(events) or not old <= new <= len(events) or not _are_log_events(events):
            return None
        by_time = sorted(range(len(events)), key=lambda index: events[index]["timestamp"])
        errors = {index: self._refusal("too old") for index in by_time[:old]}
        return errors | {index: self._refusal("too new") for index in by_time[new:]}


def _are_log_events(payloads: Sequence[Any]) -> bool:
    return all(
        isinstance(it, Mapping) and it.keys() == {"timestamp", "message"} and isinstance(it["timestamp"], int)
        for it in payloads
    )
