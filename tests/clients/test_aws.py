"""AWS answers that say 200 and name what failed, as botocore parses them."""

import json

import pytest

from spillq.testing import let_time_pass
from tests.clients.support import as_json, aws_client, items_of, name_of, verdict_for

THREE = ["a", "b", "c"]


@pytest.fixture
def call(server):
    """Judges one operation of a service that gives this answer. Either may depend on the batch."""

    def call(service, operation, payloads, request, answer):
        def send(batch):
            reply = answer(batch) if callable(answer) else answer
            server.script.append(reply if isinstance(reply, tuple) else as_json(reply))
            return getattr(client, operation)(**request)

        client = clients[service] = clients.get(service) or aws_client(service, server.url)
        return verdict_for(payloads, send)

    clients = {}
    return call


@pytest.mark.parametrize(
    ("service", "operation", "request_", "results"),
    [
        (
            "firehose",
            "put_record_batch",
            {"DeliveryStreamName": "s", "Records": [{"Data": b""}]},
            "RequestResponses",
        ),
        (
            "kinesis",
            "put_records",
            {"StreamName": "s", "Records": [{"Data": b"", "PartitionKey": "k"}]},
            "Records",
        ),
        ("events", "put_events", {"Entries": [{}]}, "Entries"),
    ],
)
def test_results_in_order(call, service, operation, request_, results):
    answer = {results: [{"ErrorCode": "ThrottlingException"}, {}, {"ErrorCode": "InternalFailure"}]}
    verdict = call(service, operation, THREE, request_, answer)
    assert items_of(verdict) == {0: "Unavailable", 2: "Interrupted"}
    verdict = call(service, operation, [*THREE, "d"], request_, answer)
    assert (name_of(verdict), verdict.items) == ("Unavailable", None)
    assert call(service, operation, THREE, request_, {results: [{}, {}, {}]}) is None


def test_the_good_records_of_firehose_are_not_sent_again(server, buffer, forward):
    def answer(request):
        count = len(json.loads(request.body)["Records"])
        counts.append(count)
        failed = [{"ErrorCode": "ServiceUnavailableException"}] * (count // 2)
        return as_json({"FailedPutCount": len(failed), "RequestResponses": ([{}] * count + failed)[-count:]})

    def send(batch):
        return client.put_record_batch(
            DeliveryStreamName="s", Records=[{"Data": it} for it in batch.payloads]
        )

    counts, server.answer, client = [], answer, aws_client("firehose", server.url)
    buffer.push_many([b"x"] * 8)
    let_time_pass(forward(buffer, send), "1m")
    assert (counts, len(buffer), len(buffer.dead_letters)) == ([8, 4, 2, 1], 0, 0)


def test_statements(call):
    error = {"Code": "ValidationError", "Message": "no key"}
    request, answer = {"Statements": [{"Statement": "s"}]}, {"Responses": [{}, {"Error": error}, {}]}
    verdict = call("dynamodb", "batch_execute_statement", THREE, request, answer)
    assert (items_of(verdict), verdict.items[1].error.problem) == ({1: "Rejected"}, error)


@pytest.mark.parametrize(
    ("payloads", "ids", "expected"),
    [
        (THREE, lambda batch: [entry.id for entry in batch], {2: "Rejected"}),
        (THREE, lambda batch: ["0", "1", "2"], {2: "Rejected"}),
        (THREE, lambda batch: ["1", "2", "3"], {2: "Rejected"}),
        ([{"Id": name} for name in "210"], lambda batch: ["2", "1", "0"], {2: "Rejected"}),
        (THREE, lambda batch: ["x", "y", "z"], None),
        (THREE, lambda batch: ["0", "1"], None),
    ],
)
def test_messages_by_the_ids_that_the_sender_chose(payloads, ids, expected):
    def send(batch):
        *good, bad = ids(batch)
        failed = [{"Id": bad, "SenderFault": True, "Code": "SomethingNew"}]
        return {"ResponseMetadata": {}, "Successful": [{"Id": name} for name in good], "Failed": failed}

    verdict = verdict_for(payloads, send)
    assert (name_of(verdict), items_of(verdict)) == ("Rejected", expected)


def test_sqs(call):
    request = {"QueueUrl": "q", "Entries": [{"Id": "0", "MessageBody": "m"}]}
    answer = {"Successful": [{"Id": "2"}, {"Id": "0"}], "Failed": [{"Id": "1", "Code": "InternalError"}]}
    assert items_of(call("sqs", "send_message_batch", THREE, request, answer)) == {1: "Interrupted"}


def test_trace_segments(call):
    def put(payloads):
        answer = {"UnprocessedTraceSegments": [{"Id": "b", "ErrorCode": "InvalidTraceId"}]}
        verdict = call("xray", "put_trace_segments", payloads, {"TraceSegmentDocuments": []}, answer)
        return name_of(verdict), items_of(verdict)

    assert put([json.dumps({"id": name}) for name in THREE]) == ("Rejected", {1: "Rejected"})
    assert put([{"id": name} for name in "abb"]) == put(THREE) == ("Rejected", None)


def test_iot_entries(call):
    def put(payloads, *codes):
        answer = {"errorEntries": [{"entryId": "1", "errors": [{"errorCode": code} for code in codes]}]}
        verdict = call("iotsitewise", "batch_put_asset_property_value", payloads, {"entries": []}, answer)
        return name_of(verdict), items_of(verdict)

    named, stale = [{"entryId": name} for name in "123"], "TimestampOutOfRangeException"
    assert put(named, stale) == ("Rejected", {0: "Rejected"})
    assert put(named, stale, "ThrottlingException") == ("Unavailable", {0: "Unavailable"})
    assert put(THREE, stale) == ("Rejected", None)  # it may be the first or the second


def test_log_events(call):
    def put(payloads, **info):
        request = {"logGroupName": "g", "logStreamName": "s", "logEvents": events}
        verdict = call("logs", "put_log_events", payloads, request, {"rejectedLogEventsInfo": info})
        return name_of(verdict), verdict.items and sorted(verdict.items)

    events = [{"timestamp": time, "message": "m"} for time in (30, 99, 1, 20)]
    assert put(events, tooOldLogEventEndIndex=1, tooNewLogEventStartIndex=3) == ("Rejected", [1, 2])
    assert put(events, tooOldLogEventEndIndex=1, expiredLogEventEndIndex=2) == ("Rejected", [2, 3])
    assert (
        put(events, tooOldLogEventEndIndex=0) == put(events, tooOldLogEventEndIndex=5) == ("Rejected", None)
    )
    assert put(THREE, tooOldLogEventEndIndex=1) == ("Rejected", None)


def test_a_function_that_failed(call):
    def invoke(headers):
        return name_of(call("lambda", "invoke", THREE, {"FunctionName": "f"}, (200, headers, b"{}")))

    assert (invoke({"X-Amz-Function-Error": "Unhandled"}), invoke({})) == ("DeliveryError", "Delivered")
