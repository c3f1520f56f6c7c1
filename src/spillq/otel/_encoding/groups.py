"""The two levels above every item: its resource, and its instrumentation scope."""

from collections.abc import Callable, Iterable
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from spillq.otel._encoding.attributes import Forms

Refuse = Callable[[int, Exception], None]
"""Is told how many spans, log records or data points were left out, and why."""

Fill = Callable[[Any, Any, Forms], None]
"""Fills an empty message from one of the SDK's objects."""

ITEM_DEPTH = 3  # below the request, a resource and a scope


def fill_resource(group: Any, resource: Resource, forms: Forms) -> None:
    group.resource.SetInParent()
    forms.start(group.resource, resource.attributes, 2)
    group.schema_url = resource.schema_url or ""


def fill_scope(group: Any, scope: InstrumentationScope | None, forms: Forms) -> None:
    group.scope.SetInParent()
    if scope is not None:
        forms.start(group.scope, scope.attributes, 3)
        group.scope.name = scope.name or ""
        group.scope.version = scope.version or ""
        group.schema_url = scope.schema_url or ""


def fill_groups(
    resources: Any, fields: tuple[str, str], items: Iterable[Any], fill: Fill, refuse: Refuse
) -> None:
    """Add each span or log record under its resource and scope. Equal ones share a group.

    `fields` are the repeated fields that lead from one of `resources` to its items.
    """
    scopes_field, items_field = fields
    forms = Forms()
    groups: dict[Resource, tuple[Any, dict[InstrumentationScope | None, Any]]] = {}

    def add_with_groups(item: Any, resource: Resource, scope: InstrumentationScope | None) -> Any:
        """Add the item and the groups that it lacks, or nothing at all. Returns the items of its group."""
        found: tuple[Any, dict[Any, Any]] = groups.get(resource) or (None, {})
        old_scopes, by_scope = found
        scopes = old_scopes
        messages = old_messages = by_scope.get(scope)
        try:
            if scopes is None:
                scopes = getattr(_add(resources, fill_resource, resource, forms), scopes_field)
            if messages is None:
                messages = getattr(_add(scopes, fill_scope, scope, forms), items_field)
            _add(messages, fill, item, forms)
        except Exception:
            if scopes is not old_scopes:
                del resources[-1]
            elif messages is not old_messages:
                del scopes[-1]
            raise
        if scopes is not old_scopes:
            groups[resource] = scopes, by_scope
        if messages is not old_messages:
            by_scope[scope] = messages
        return messages

    # Hashing a resource costs more than encoding an item, and nearly all items share a few objects.
    # An entry holds on to its objects, so that no others can take their ids.
    known: dict[tuple[int, int], tuple[Any, object, object]] = {}
    for item in items:
        try:
            resource, scope = item.resource, item.instrumentation_scope
            identity = id(resource), id(scope)
            if entry := known.get(identity):
                _add(entry[0], fill, item, forms)
            else:
                known[identity] = add_with_groups(item, resource, scope or None), resource, scope
        except Exception as error:
            refuse(1, error)


def _add(messages: Any, fill: Fill, source: object, forms: Forms) -> Any:
    message = messages.add()
    try:
        fill(message, source, forms)
    except Exception:
        del messages[-1]
        raise
    return message
