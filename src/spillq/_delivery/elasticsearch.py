"""What a bulk answer from Elasticsearch or OpenSearch says of each item. It is read as a plain mapping."""

from collections.abc import Mapping
from typing import Any

from spillq._delivery.outcomes import DeliveryError, Rejected, Unavailable, as_hint, error_for_status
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
    if isinstance(items, list) and items and all(map(is_item, items)):
        if errors is not True or any(map(_is_faulty, items)):
            return {index: error for index, item in enumerate(items) if (error := error_for_item(item))}
    elif errors is not True:
        return None
    raise DeliveryError("the bulk answer has errors, and does not say which items failed")


def is_item(item: object) -> bool:
    if not isinstance(item, dict) or len(item) != 1:
        return False
    ((action, result),) = item.items()
    return action in _ACTIONS and isinstance(result, dict) and ("status" in result or "error" in result)


def _is_faulty(item: Mapping[str, Any]) -> bool:
    (result,) = item.values()
    return bool(result.get("error")) or result.get("status") not in range(200, 300)


def error_for_item(item: Mapping[str, Any]) -> DeliveryError | None:
    """The server's reason quotes the document, so it goes into `problem` only, which is never logged."""
    if not _is_faulty(item):
        return None
    ((action, result),) = item.items()
    status, problem = result.get("status"), result.get("error")
    details = problem if isinstance(problem, Mapping) else {}
    kind = scrub(details.get("type") or "the item failed")
    if not isinstance(status, int):
        return DeliveryError(kind)
    reason = f"{kind} (status {status})"
    if (action, status) == ("create", 409) or ((action, status) == ("delete", 404) and not problem):
        return None  # as after a lost reply: what was asked for is so already
    if kind in _OUTAGE_TYPES or str(details.get("reason")).startswith(_OUTAGE_REASONS):
        return Unavailable(reason)
    superseded = (action, status) == ("index", 409)  # whereas an update that lost a race can win the next
    if status in (400, 413, 422) or superseded or kind == "document_missing_exception":
        return as_hint(Rejected(reason, status, problem))
    error = error_for_status(status) or DeliveryError()
    error.reason, error.args = reason, (reason,)
    return error
