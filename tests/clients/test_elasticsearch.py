"""Bulk answers, through Elasticsearch's client, its helpers and a plain HTTP client."""

import json

import pytest
import requests
from elasticsearch import Elasticsearch, helpers

from spillq import DeliveryError
from spillq._delivery.judging.elasticsearch import failed_items
from spillq.testing import let_time_pass
from tests.clients.support import as_json, items_of, name_of, verdict_for

TYPES = {400: "document_parsing_exception", 403: "cluster_block_exception", 429: "es_rejected_execution"}
DOCUMENTS = [{"status": status} for status in (201, 429, 400, 201)]
FAILED = {1: "Unavailable", 2: "Rejected"}


def result(status, kind=None, reason="Preview of field's value: 'private'"):
    kind = kind or TYPES.get(status)
    return {"status": status, **({"error": {"type": kind, "reason": reason}} if kind else {})}


def bulk_answer(request, status_of=lambda document: document["status"]):
    lines = [json.loads(line) for line in request.body.splitlines()]
    items = [
        {"index": {"_id": action["index"].get("_id", f"made{number}"), **result(status_of(document))}}
        for number, (action, document) in enumerate(zip(lines[::2], lines[1::2], strict=True))
    ]
    body = {"errors": any("error" in item["index"] for item in items), "items": items}
    return as_json(body, **{"X-Elastic-Product": "Elasticsearch"})


@pytest.fixture
def client(server, monkeypatch):
    monkeypatch.setattr(server.RequestHandlerClass, "do_PUT", lambda it: it.do_POST(), raising=False)
    server.answer = bulk_answer
    with Elasticsearch(server.url, max_retries=0) as client:
        yield client


def operations(documents):
    return [line for document in documents for line in ({"index": {}}, document)]


def test_a_bulk_answer_names_its_failed_entries(client, server):
    def post(batch):
        return requests.post(server.url, "\n".join(map(json.dumps, operations(batch.payloads))), timeout=20)

    def bulk(batch):
        return client.bulk(index="logs", operations=operations(batch.payloads))

    for send in bulk, lambda batch: bulk(batch).body, post:
        verdict = verdict_for(DOCUMENTS, send)
        assert (name_of(verdict), items_of(verdict)) == ("Unavailable", FAILED)
        assert verdict.items[2].error.problem == result(400)["error"]
        assert "private" not in verdict.items[2].text
        assert verdict_for(DOCUMENTS[:1], send) is None


def test_only_the_failed_documents_are_sent_again_or_set_aside(client, server, buffer, forward):
    def status_of(document):
        seen.append(document["number"])
        return {3: 400, 5: 429 if seen.count(5) < 3 else 201}.get(document["number"], 201)

    seen, server.answer = [], lambda request: bulk_answer(request, status_of)
    buffer.push_many({"number": number} for number in range(8))
    send = lambda batch: client.bulk(index="logs", operations=operations(batch.payloads))  # noqa: E731
    let_time_pass(forward(buffer, send), "1m")
    assert (seen, len(buffer)) == ([*range(8), 5, 5], 0)
    (letter,) = buffer.dead_letters
    assert (letter.payload, letter.status, letter.problem) == ({"number": 3}, 400, result(400)["error"])


def test_ids_count_for_more_than_places(client):
    def send(batch):
        lines = [line for it in reversed(batch.entries) for line in ({"index": {"_id": it.id}}, it.payload)]
        return client.bulk(index="logs", operations=lines)

    assert items_of(verdict_for(DOCUMENTS, send)) == FAILED


def test_nothing_is_acked_if_the_items_are_not_the_entries(client):
    def sorting_in_place(batch):
        batch.payloads.sort(key=lambda document: document["status"])
        return client.bulk(index="logs", operations=operations(batch.payloads))

    def two_for_each(batch):
        return client.bulk(index="logs", operations=operations(batch.payloads * 2))

    for send in sorting_in_place, two_for_each:
        verdict = verdict_for(DOCUMENTS, send)
        assert (name_of(verdict), verdict.items) == ("Unavailable", None)


def test_the_helpers_errors_are_matched_by_id_or_not_at_all(client):
    def bulk(actions, **options):
        return helpers.bulk(client, actions, index="logs", **{"raise_on_error": False, **options})

    def by_entry(batch, **options):
        return bulk([{"_id": entry.id, **entry.payload} for entry in batch.entries], **options)

    def streaming(batch):
        return list(helpers.streaming_bulk(client, batch.payloads, index="logs", raise_on_error=False))

    with_ids = [{"_id": number, **document} for number, document in enumerate(DOCUMENTS)]
    assert items_of(verdict_for(with_ids, lambda batch: bulk(batch.payloads))) == FAILED
    assert items_of(verdict_for(DOCUMENTS, by_entry)) == FAILED
    for send in lambda batch: bulk(batch.payloads), lambda it: by_entry(it, raise_on_error=True), streaming:
        verdict = verdict_for(DOCUMENTS, send)
        assert (name_of(verdict), verdict.items) == ("Unavailable", None)
    assert verdict_for(DOCUMENTS[:1] * 500, by_entry) is None  # which returns (500, [])


@pytest.mark.parametrize(
    ("action", "item", "kind"),
    [
        ("create", result(409, "version_conflict_engine_exception"), "NoneType"),
        ("index", result(409, "version_conflict_engine_exception"), "Rejected"),
        ("update", result(409, "version_conflict_engine_exception"), "DeliveryError"),
        ("delete", result(404), "NoneType"),
        ("update", result(404, "document_missing_exception"), "Rejected"),
        ("index", result(404, "index_not_found_exception"), "Unavailable"),
        ("index", result(403), "Unavailable"),
        ("index", result(403, "security_exception"), "Unauthorized"),
        ("index", result(400, "index_closed_exception"), "Unavailable"),
        ("index", result(400, "illegal_argument_exception", "no write index is defined for"), "Unavailable"),
        ("index", {"error": "filtered"}, "DeliveryError"),
    ],
)
def test_what_an_item_means(action, item, kind):
    assert type(failed_items({"errors": True, "items": [{action: item}]}).get(0)).__name__ == kind


@pytest.mark.parametrize("items", [None, [], [{"index": {"_id": "1"}}], [{"index": {"status": 201}}]])
def test_errors_that_are_not_located_fail_the_batch(items):
    with pytest.raises(DeliveryError, match="does not say"):
        failed_items({"errors": True, "items": items})
    assert name_of(verdict_for([1], lambda batch: {"errors": True, "items": items})) == "DeliveryError"


@pytest.mark.parametrize("answer", [{}, {"errors": []}, {"items": [1]}, {"items": [{"status": 500}]}])
def test_other_answers_are_not_bulk_answers(answer):
    assert failed_items(answer) is None
