"""What a bulk answer from Elasticsearch or OpenSearch says of each item. It is read as a plain mapping."""

import sys
from collections.abc import Mapping
from typing import Any

from spillq._delivery.judging.items import FailedItems, Naming
from spillq._delivery.outcomes import (
    DeliveryError,
    Rejected,
    Unavailable,
    error_for_status,
    inferred,
    reworded,
)
from spillq._delivery.scrubbing import scrub

_ACTIONS = {"create", "delete", "index", "update"}
# These come as 400 or 403, yet are about the index or the cluster, and pass once someone has put it right.
_OUTAGE_TYPES = {"cluster_block_exception", "index_closed_exception", "validation_exception"}
_OUTAGE_REASONS = ("no write index is defined", "pipeline with id [")


def failed_items(answer: Mapping[str, Any]) -> dict[int, DeliveryError] | None:
    """The error of each failed item, by its index in `answer["items"]`. None if this is no bulk answer.

    `filter_path` can leave items out, so compare their number with the request's before using an index.
    An answer that has errors and does not say where raises DeliveryError.
    """
    errors, items = answer.get("errors"), answer.get("items")
    if errors is False:
        return {}
    if isinstance(items, list) and items and all(map(_is_item, items)):
        if errors is not True or any(map(_is_faulty, items)):
            return {index: error for index, item in enumerate(items) if (error := _error_for_item(item))}
    elif errors is not True:
        return None
    raise DeliveryError("the bulk answer has errors, and does not say which items failed")


def error_for_bulk(answer: Mapping[str, Any]) -> DeliveryError | None:
    try:
        errors = failed_items(answer)
    except DeliveryError as error:
        return error
    if not errors:
        return None
    ids = [_id_of(item) for item in answer["items"]]
    return FailedItems(errors, Naming(len(ids), dict(enumerate(ids)), "_id", in_order=True))


def is_from_helpers(value: tuple[Any, ...], entries: int | None) -> bool:
    """Whether this is the `(count, errors)` of `helpers.bulk`, or an `(ok, item)` of `streaming_bulk`."""
    if len(value) != 2 or not isinstance(value[0], int):
        return False
    if value[1] == []:  # which could be a status and its body
        return value[0] == entries and ("elasticsearch" in sys.modules or "opensearchpy" in sys.modules)
    return all(map(_is_item, value[1])) if isinstance(value[1], list) else _is_item(value[1])


def error_for_helpers(value: tuple[Any, ...]) -> DeliveryError | None:
    """The helpers list only the items that failed, so only ids can say which those are."""
    succeeded, items = value if isinstance(value[1], list) else (0, [value[1]])
    errors = {index: error for index, item in enumerate(items) if (error := _error_for_item(item))}
    ids = {index: _id_of(items[index]) for index in errors}
    return FailedItems(errors, Naming(succeeded + len(items), ids, "_id")) if errors else None


def error_for_bulk_index_error(error: BaseException) -> DeliveryError | None:
    """The helpers raise it at the first chunk that has a failure, so the rest may never have been sent."""
    items = getattr(error, "errors", None)
    if type(error).__name__ != "BulkIndexError" or not isinstance(items, list):
        return None
    errors = {index: found for index, item in enumerate(items) if (found := _error_for_item(item))}
    return FailedItems(errors).overall if errors else None


def _id_of(item: Mapping[str, Any]) -> object:
    (result,) = item.values()
    return result.get("_id")


def _is_item(item: object) -> bool:
    if not isinstance(item, dict) or len(item) != 1:
        return False
    ((action, result),) = item.items()
    return action in _ACTIONS and isinstance(result, dict) and ("status" in result or "error" in result)


def _is_faulty(item: Mapping[str, Any]) -> bool:
    (result,) = item.values()
    return bool(result.get("error")) or result.get("status") not in range(200, 300)


def _error_for_item(item: Mapping[str, Any]) -> DeliveryError | None:
    """The server's reason quotes the document, so it goes into `problem` only, which is never logged."""
    if not _is_faulty(item):
        return None
    ((action, result),) = item.items()
    status, problem = result.get("status"), result.get("error")
    details = problem if isinstance(problem, Mapping) else {}
    kind = scrub(details.get("type") or "the item failed")
    if not isinstance(status, int):
        return inferred(DeliveryError, kind, None, problem)
    reason = f"{kind} (status {status})"
    if (action, status) == ("create", 409) or ((action, status) == ("delete", 404) and not problem):
        return None  # as after a lost reply: what was asked for is so already
    if kind in _OUTAGE_TYPES or str(details.get("reason")).startswith(_OUTAGE_REASONS):
        return Unavailable(reason)
    superseded = (action, status) == ("index", 409)  # whereas an update that lost a race can win the next
    if status in (400, 413, 422) or superseded or kind == "document_missing_exception":
        return inferred(Rejected, reason, status, problem)
    return reworded(error_for_status(status) or DeliveryError(), reason, problem)
