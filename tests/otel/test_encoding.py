"""Our encoders against the installed SDK's, on seeded random items. A failure names its seed."""

import enum
import functools
import logging
import math
import random
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import Decimal
from itertools import product
from types import FunctionType, MappingProxyType, SimpleNamespace

import pytest
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics as sdk_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans as sdk_spans
from opentelemetry.sdk.metrics import Exemplar, MeterProvider
from opentelemetry.sdk.metrics import export as points
from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation, View
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, SpanLimits, TracerProvider
from opentelemetry.sdk.util import BoundedList
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags, TraceState

from spillq.otel._encoding import encode_logs, encode_metrics, encode_spans

try:
    from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs as sdk_logs
    from opentelemetry.logs import LogRecord, SeverityNumber
    from opentelemetry.sdk.logs import ReadableLogRecord
except ImportError:  # before SDK 1.46
    from opentelemetry._logs import LogRecord, SeverityNumber
    from opentelemetry.exporter.otlp.proto.common._log_encoder import encode_logs as sdk_logs
    from opentelemetry.sdk._logs import ReadableLogRecord

SEEDS = range(400)
RESOURCE = Resource({"service.name": "shop"})
SCOPE = InstrumentationScope("shop")
CONTEXT = SpanContext(1, 2, False)
SURROGATE = "caf\udce9"


class Text(str):
    def __str__(self):
        return "not what it holds"


class Number(int):
    pass


class Real(float):
    pass


Colour = enum.Enum("Colour", {"RED": "red"}, type=str)
Level = enum.IntEnum("Level", {"HIGH": 3})
Plain = enum.Enum("Plain", {"ONE": 1})


def span(name="span", **fields):
    return ReadableSpan(name, **{"context": CONTEXT, "resource": RESOURCE} | fields)


def record(body="text", resource=RESOURCE, instrumentation_scope=None, **fields):
    made = LogRecord(body=body, observed_timestamp=1)
    for name, value in fields.items():
        setattr(made, name, value)
    return ReadableLogRecord(made, resource, instrumentation_scope)


def point(value=1, attributes=None, exemplars=()):
    return points.NumberDataPoint(attributes, 1, 2, value, exemplars)


def gauge(*data_points, name="gauge"):
    return points.Metric(name, "", "", points.Gauge(data_points))


def under(*metrics, resource=RESOURCE, scope=SCOPE):
    return points.ResourceMetrics(resource, [points.ScopeMetrics(scope, metrics, "")], "")


def collection(*metrics):
    return points.MetricsData([under(*metrics)])


# Before 1.43 the SDK skipped None, or sent it as no value at all. We follow the newer ones.
SDK_KEEPS_NONE = sdk_logs([record(None)]).resource_logs[0].scope_logs[0].log_records[0].HasField("body")
TEXTS = ["", "a", "GET /", "naïve ☃ \U0001f600", "\0", "x" * 200, Text("sub"), Colour.RED]
INTEGERS = [0, 1, -1, 2**63 - 1, -(2**63), True, False, Number(7), Level.HIGH]
REALS = [0.0, -0.0, 1.0, 2.5, math.nan, math.inf, -math.inf, 5e-324, Real(1.5)]
SCALARS = [*TEXTS, *INTEGERS, *REALS, b"", b"\xff\0", bytearray(b"ab"), range(2), *[None] * SDK_KEEPS_NONE]
UNFIT = [SURROGATE, 2**63, -(2**63) - 1, 10**40, Decimal(1), Plain.ONE, {1}, 1j]


class Maker(random.Random):
    """Makes items of every shape. Now and then a field is one that no encoder can take."""

    def __init__(self, seed):
        super().__init__(seed)
        twin = {"service.name": "shop", "port": 1}
        self.resources = [Resource(twin), Resource(twin), Resource(twin | {"port": True})]
        self.resources += [
            Resource(twin, "https://a"),
            Resource({}),
            Resource({"odd": self.choice(INTEGERS)}),
        ]
        self.scopes = [InstrumentationScope("a"), InstrumentationScope("a"), InstrumentationScope("")]
        self.scopes += [
            InstrumentationScope("a", "1", "https://b"),
            InstrumentationScope("a", None, None, twin),
        ]

    def rarely(self, usual, *bad):
        return self.choice(bad) if self.random() < 0.01 else usual

    def some(self, make, most=3):
        return [make() for _ in range(self.randint(0, most))]

    def text(self):
        return self.rarely(self.choice([*TEXTS, None]), SURROGATE, 7)

    def unsigned(self, bits=64):
        return self.rarely(self.choice([None, 0, 2**bits - 1, self.getrandbits(bits)]), -1, 2**bits, 1.5)

    def identifier(self, bits):
        return self.rarely(self.choice([0, 1, 2**bits - 1, self.getrandbits(bits)]), -1, 2**bits)

    def number(self):
        return self.rarely(self.choice(INTEGERS[:5] + INTEGERS[7:] + REALS), 2**63, "1", None)

    def key(self):
        return self.choice([f"key.{self.randrange(9)}"] * 30 + [*TEXTS, SURROGATE, 7, None, b"bytes"])

    def value(self, depth=0):
        shape = self.randrange(12 if depth < 3 else 9)
        if shape < 9:
            return self.choice(SCALARS if shape else UNFIT)
        if shape < 11:
            return self.choice([list, tuple])(self.some(lambda: self.value(depth + 1)))
        return self.choice([dict, OrderedDict])(self.some(lambda: (self.key(), self.value(depth + 1))))

    def attributes(self):
        plain = dict(self.some(lambda: (self.key(), self.value()), 6))
        if self.random() < 0.5:
            return self.choice([plain, plain, MappingProxyType(plain), None])
        fit = {key: value for key, value in plain.items() if SDK_KEEPS_NONE or isinstance(value, str | int)}
        return BoundedAttributes(self.choice([None, 0, 2]), fit, max_value_len=self.choice([None, 3]))

    def context(self):
        state = TraceState(self.sample([("a", "1"), ("b@c", "x:y")], self.randrange(3)))
        flags = TraceFlags(self.randrange(4))
        return SpanContext(self.identifier(128), self.identifier(64), self.random() < 0.5, flags, state)

    def bounded(self, make):
        made = self.some(make)
        return self.choice([made, BoundedList.from_seq(self.choice([None, 0, 1]), made)])

    def span(self):
        return ReadableSpan(
            self.text(),
            self.rarely(self.context(), None),
            self.choice([None, self.context()]),
            self.choice(self.resources),
            self.attributes(),
            self.bounded(lambda: Event(self.text(), self.attributes(), self.unsigned())),
            self.bounded(lambda: Link(self.context(), self.attributes())),
            self.rarely(self.choice(list(SpanKind)), None, 1),
            status=self.choice(
                [None, Status(), Status(StatusCode.OK), Status(StatusCode.ERROR, self.text())]
            ),
            start_time=self.unsigned(),
            end_time=self.unsigned(),
            instrumentation_scope=self.choice([None, *self.scopes]),
        )

    def record(self):
        return record(
            self.value(),
            self.choice(self.resources),
            self.choice([None, *self.scopes]),
            timestamp=self.unsigned(),
            observed_timestamp=self.unsigned(),
            trace_id=self.identifier(128),
            span_id=self.identifier(64),
            trace_flags=TraceFlags(self.randrange(4)),
            severity_text=self.text(),
            severity_number=self.choice([None, *SeverityNumber]),
            attributes=self.attributes(),
            event_name=self.text(),
        )

    def exemplar(self):
        ids = [self.choice([None, self.identifier(bits), self.identifier(bits)]) for bits in (64, 128)]
        return Exemplar(self.attributes(), self.number(), self.unsigned(), *ids)

    def counts(self):
        return self.some(lambda: self.identifier(64))

    def point(self, kind):
        head = self.attributes(), self.unsigned(), self.unsigned()
        exemplars = self.some(self.exemplar, 2)
        if kind in (points.Gauge, points.Sum):
            return points.NumberDataPoint(*head, self.number(), exemplars)
        total, *extremes = [self.choice([None, 0, self.number(), self.number()]) for _ in range(3)]
        if kind is points.Histogram:
            buckets = [
                self.choice([None, made, tuple(made)]) for made in (self.counts(), self.some(self.number))
            ]
            return points.HistogramDataPoint(*head, self.unsigned(), total, *buckets, *extremes, exemplars)
        sides = [points.Buckets(self.randint(-2, 2), self.counts()) for _ in range(2)]
        middle = self.unsigned(), total, self.randint(-10, 20), self.unsigned(), *sides, self.randrange(2)
        return points.ExponentialHistogramDataPoint(*head, *middle, *extremes, exemplars)

    def metric(self):
        kind = self.choice([points.Gauge, points.Sum, points.Histogram, points.ExponentialHistogram])
        fields = [self.some(lambda: self.point(kind))]
        if kind is not points.Gauge:
            fields.append(self.choice(list(points.AggregationTemporality)))
        if kind is points.Sum:
            fields.append(self.random() < 0.5)
        return points.Metric(self.text(), self.text(), self.text(), kind(*fields))

    def collection(self, make):
        def scopes():
            chosen = self.sample(self.scopes[1:], self.randrange(3))
            return [points.ScopeMetrics(scope, make(), "https://unused") for scope in chosen]

        chosen = self.sample(self.resources[1:], self.randrange(3))
        return points.MetricsData(
            [points.ResourceMetrics(each, scopes(), "https://unused") for each in chosen]
        )


@pytest.fixture(autouse=True)
def _quiet_sdk():
    """The SDK logs a traceback for each bad attribute, which would take most of the time here."""
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def received(request):
    """What a receiver parses, as bytes again: messages with a NaN in them are never equal."""
    return type(request).FromString(request.SerializeToString()).SerializeToString(deterministic=True)


def encoded(encode, data):
    """The request, and the size of each refusal."""
    refusals = []
    request = encode(data, lambda count, error: refusals.append((count, error)))
    assert all(isinstance(error, Exception) for _, error in refusals)
    return request, [count for count, _ in refusals]


def assert_encodes(encode, data, expected, refused=(), note=""):
    request, refusals = encoded(encode, data)
    assert refusals == list(refused), note
    assert received(request) == received(expected), f"{note}\nours: {request}\nexpected: {expected}"


def takes(sdk_encode, data):
    try:
        received(sdk_encode(data))
    except Exception:
        return False
    return True


def spans_in(request):
    return [each for group in request.resource_spans for scope in group.scope_spans for each in scope.spans]


BOTH = pytest.mark.parametrize(
    ("encode", "sdk_encode", "make"), [(encode_spans, sdk_spans, span), (encode_logs, sdk_logs, record)]
)


@BOTH
def test_any_batch_is_encoded_as_the_sdk_encodes_its_good_items(encode, sdk_encode, make):
    kept = refused = 0
    for seed in SEEDS:
        maker = Maker(seed)
        items = maker.some(getattr(maker, make.__name__), 8)
        good = [item for item in items if takes(sdk_encode, [item])]
        assert_encodes(encode, iter(items), sdk_encode(good), [1] * (len(items) - len(good)), f"seed {seed}")
        kept, refused = kept + len(good), refused + len(items) - len(good)
    assert kept > 700
    assert refused > 50


def test_any_collection_is_encoded_as_the_sdk_encodes_it():
    for seed in SEEDS:
        maker = Maker(seed)
        data = maker.collection(
            lambda maker=maker: [
                each for each in maker.some(maker.metric) if takes(sdk_metrics, collection(each))
            ]
        )
        assert_encodes(encode_metrics, data, sdk_metrics(data), note=f"seed {seed}")


def test_any_bad_data_point_costs_only_itself():
    refused = 0
    for seed in SEEDS:
        metric = replace(Maker(seed).metric(), name="name", description="", unit="")

        def with_points(chosen, metric=metric):
            return collection(replace(metric, data=replace(metric.data, data_points=chosen)), gauge(point()))

        every = metric.data.data_points
        good = [each for each in every if takes(sdk_metrics, with_points([each]))]
        expected = sdk_metrics(with_points(good) if good or not every else collection(gauge(point())))
        assert_encodes(
            encode_metrics, with_points(every), expected, [1] * (len(every) - len(good)), f"seed {seed}"
        )
        refused += len(every) - len(good)
    assert refused > 15


def test_what_a_tracer_makes_within_its_limits_is_encoded_as_the_sdk_does():
    limits = SpanLimits(max_attributes=2, max_events=1, max_links=1, max_attribute_length=4)
    tracer = TracerProvider(span_limits=limits, shutdown_on_exit=False).get_tracer("test", "1", "https://a")
    attributes = {"a": "long text", "b": [1, 2], "c": 1.0}
    with tracer.start_as_current_span("parent") as parent:
        child = tracer.start_span("child", attributes=attributes, links=[Link(CONTEXT, attributes)] * 3)
        for _ in range(4):
            child.add_event("event", attributes)
        child.end()
    assert_encodes(encode_spans, [child, parent], sdk_spans([child, parent]))
    sent = spans_in(encoded(encode_spans, [child])[0])[0]
    assert (sent.dropped_attributes_count, sent.dropped_links_count, sent.dropped_events_count) == (1, 2, 3)


def test_what_a_meter_collects_is_encoded_as_the_sdk_does():
    reader = points.InMemoryMetricReader()
    views = [View(instrument_name="exponential", aggregation=ExponentialBucketHistogramAggregation())]
    meter = MeterProvider([reader], views=views, shutdown_on_exit=False).get_meter("test")
    with TracerProvider(shutdown_on_exit=False).get_tracer("test").start_as_current_span("for exemplars"):
        for value in (0, 1, 2.5, 1e6):
            attributes = {"small": value < 2}
            meter.create_counter("counter").add(value, attributes)
            meter.create_up_down_counter("up_down").add(-value, attributes)
            meter.create_gauge("gauge").set(value, attributes)
            meter.create_histogram("explicit").record(value, attributes)
            meter.create_histogram("exponential").record(value, attributes)
    data = reader.get_metrics_data()
    assert "exemplars" in str(sdk_metrics(data))
    assert_encodes(encode_metrics, data, sdk_metrics(data))


def test_none_is_an_empty_value_with_every_sdk():
    request, _ = encoded(encode_logs, [record(None, attributes={"a": None, "b": [None], "c": {"d": None}})])
    sent = request.resource_logs[0].scope_logs[0].log_records[0]
    a, b, c = sent.attributes
    for holder, field in [(sent, "body"), (a, "value"), (c.value.kvlist_value.values[0], "value")]:
        assert holder.HasField(field)
        assert getattr(holder, field).WhichOneof("value") is None
    assert [each.WhichOneof("value") for each in b.value.array_value.values] == [None]


def test_a_severity_may_be_a_plain_int_with_every_sdk():
    expected = sdk_logs([record(severity_number=SeverityNumber.INFO)])
    assert_encodes(encode_logs, [record(severity_number=9)], expected)


PLACES = {
    "span": (encode_spans, sdk_spans, lambda deep: [span(attributes=deep)]),
    "event": (encode_spans, sdk_spans, lambda deep: [span(events=[Event("event", deep, 1)])]),
    "link": (encode_spans, sdk_spans, lambda deep: [span(links=[Link(CONTEXT, deep)])]),
    "record": (encode_logs, sdk_logs, lambda deep: [record(attributes=deep)]),
    "body": (encode_logs, sdk_logs, lambda deep: [record(deep["deep"])]),
    "point": (encode_metrics, sdk_metrics, lambda deep: collection(gauge(point(1, deep)))),
    "exemplar": (
        encode_metrics,
        sdk_metrics,
        lambda deep: collection(gauge(point(exemplars=[Exemplar(deep, 1, 1)]))),
    ),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("core", [1, [], {"a": 1}, {"a": []}], ids=repr)
def test_values_nest_as_deep_as_a_receiver_parses_and_no_deeper(place, core):
    encode, sdk_encode, make = PLACES[place]
    value, outcomes = core, set()
    for levels in range(1, 51):
        value = [value]
        if levels < 42:
            continue
        data = make({"deep": value})
        request, _ = encoded(encode, data)
        received(request)
        whole = takes(sdk_encode, data) and len(received(sdk_encode(data))) > 4 * levels
        if whole:
            assert_encodes(encode, data, sdk_encode(data))
        outcomes.add(whole)
    assert outcomes == {True, False}


def test_a_value_that_holds_itself_is_left_out():
    loop = []
    loop += [loop, {"again": loop}]
    records = [record(loop), record(attributes={"loop": loop, "kept": 1})]
    assert_encodes(encode_logs, records, sdk_logs([record(attributes={"kept": 1})]), [1])


@BOTH
def test_a_bad_item_leaves_no_group_behind(encode, sdk_encode, make):
    other, bad_scope = Resource({"other": 1}), InstrumentationScope(SURROGATE)
    good = [make("a"), make("b", instrumentation_scope=SCOPE), make("c", resource=other)]
    bad = [
        make(SURROGATE, resource=other),
        make(SURROGATE, instrumentation_scope=SCOPE),
        make(instrumentation_scope=bad_scope),
        make(resource=other, instrumentation_scope=bad_scope),
        make(resource=Resource({}, SURROGATE)),
        make(resource=[]),
        None,
    ]
    assert_encodes(encode, bad, sdk_encode([]), [1] * 7)
    items = [*bad, good[0], *bad, good[1], *bad, good[2], *bad]
    assert_encodes(encode, items, sdk_encode(good), [1] * 28)


def test_bad_items_cause_no_item_to_be_read_again():
    reads = []

    class Counted(ReadableSpan):
        @property
        def name(self):
            reads.append(self)
            return super().name

    spans = [
        Counted(SURROGATE if number % 2 else "good", CONTEXT, resource=RESOURCE) for number in range(200)
    ]
    request, refusals = encoded(encode_spans, spans)
    assert (len(spans_in(request)), sum(refusals), reads) == (100, 100, spans)


def test_a_bad_metric_scope_or_resource_costs_its_own_data_points():
    two = gauge(point(), point())
    timeless = points.Metric("sum", "", "", points.Sum([point()] * 3, "sometimes", True))
    groups = [
        under(two, two, resource=Resource({}, SURROGATE)),
        under(two, scope=InstrumentationScope(SURROGATE)),
        under(gauge(point(2**64))),
        under(gauge(point(), name=SURROGATE), timeless, two, None),
    ]
    assert_encodes(
        encode_metrics, points.MetricsData(groups), sdk_metrics(collection(two)), [4, 2, 1, 1, 3, 1]
    )
    assert_encodes(encode_metrics, None, sdk_metrics(points.MetricsData([])), [1])


def test_the_points_of_an_unknown_kind_of_metric_are_counted():
    data = collection(points.Metric("summary", "", "", SimpleNamespace(data_points=[point(), point()])))
    assert_encodes(encode_metrics, data, sdk_metrics(data), [2])


def test_metrics_under_a_repeated_resource_are_kept():
    """The SDK takes it that there are none, and keeps only the last."""
    first, second = collection(gauge(point(1))), collection(gauge(point(2)))
    expected = sdk_metrics(first)
    expected.MergeFrom(sdk_metrics(second))
    both = points.MetricsData([*first.resource_metrics, *second.resource_metrics])
    assert_encodes(encode_metrics, both, expected)


SECRET = {"password": "secret"}
HIDDEN = {"password": "***"}


def secret_span(kind=ReadableSpan):
    events = BoundedList.from_seq(None, [Event("secret", SECRET, 1)])
    links = BoundedList.from_seq(None, [Link(CONTEXT, SECRET)])
    return kind("secret", CONTEXT, None, RESOURCE, BoundedAttributes(None, SECRET), events, links)


class RedactingSubclass(ReadableSpan):
    name, attributes, events, links = "hidden", HIDDEN, (), ()


class RedactingWrapper:
    name, attributes, events, links = "hidden", HIDDEN, (), ()

    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        return getattr(self._inner, name)


def test_a_span_is_what_its_public_properties_say():
    expected = sdk_spans([span("hidden", attributes=HIDDEN)])
    assert_encodes(encode_spans, [secret_span(RedactingSubclass)], expected)
    assert_encodes(encode_spans, [RedactingWrapper(secret_span())], expected)


@pytest.mark.parametrize("name", ["attributes", "events", "links"])
def test_a_patch_of_the_sdks_own_class_is_obeyed(name, monkeypatch):
    unpatched = sdk_spans([secret_span()])

    @functools.wraps(getattr(ReadableSpan, name).fget)
    def redact(self):
        return getattr(RedactingSubclass, name) if self._attributes and self._events and self._links else None

    monkeypatch.setattr(ReadableSpan, name, property(redact))
    assert sdk_spans([secret_span()]) != unpatched
    assert_encodes(encode_spans, [secret_span()], sdk_spans([secret_span()]))


@pytest.mark.parametrize("field", ["_attributes", "_events", "_links", "_dq"])
def test_an_sdk_that_renames_a_private_field_costs_nothing(field, monkeypatch):
    expected = sdk_spans([secret_span()])
    for kind in (ReadableSpan, BoundedList):
        for member in vars(kind).values():
            if isinstance(function := getattr(member, "fget", member), FunctionType):
                names = tuple("_renamed" if name == field else name for name in function.__code__.co_names)
                monkeypatch.setattr(function, "__code__", function.__code__.replace(co_names=names))
    made = secret_span()
    assert hasattr(made, "_renamed") or hasattr(BoundedList(1), "_renamed")
    assert_encodes(encode_spans, [made], expected)


def test_nothing_of_one_item_shows_in_the_next_with_the_same_keys():
    values = ["text", 1, True, 1.0, b"bytes", [1, 2], [], {"a": 1}, {}, [1, SURROGATE], 2**64]
    values += [None] * SDK_KEEPS_NONE
    spans = [span(attributes={"a": each, "b": 0}) for pair in product(values, repeat=2) for each in pair]
    assert_encodes(encode_spans, spans, sdk_spans(spans))


def test_attributes_are_what_their_items_say():
    class Bounded(BoundedAttributes):
        def __getitem__(self, key):
            return "***"

    class Dict(dict):
        def items(self):
            return HIDDEN.items()

    for attributes in (Bounded(None, SECRET), Dict(SECRET)):
        assert_encodes(encode_spans, [span(attributes=attributes)], sdk_spans([span(attributes=HIDDEN)]))
        assert_encodes(encode_logs, [record(attributes=attributes)], sdk_logs([record(attributes=HIDDEN)]))


def test_resources_that_are_made_for_each_span_are_not_mixed_up():
    class Fresh(ReadableSpan):
        @property
        def resource(self):
            return Resource({"tenant": self.name})

    spans = [Fresh(str(number % 7), CONTEXT, resource=RESOURCE) for number in range(100)]
    assert_encodes(encode_spans, spans, sdk_spans(spans))


def test_threads_encode_side_by_side():
    makers = [Maker(seed) for seed in range(4)]
    batches = [[maker.span() for _ in range(100)] for maker in makers]

    def outcome(batch):
        request, refusals = encoded(encode_spans, batch)
        return received(request), refusals

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(outcome, batches * 3)) == list(map(outcome, batches)) * 3


def test_nothing_is_logged(caplog):
    bad = {"bad": object()}
    logging.disable(logging.NOTSET)
    with caplog.at_level(logging.DEBUG):
        encoded(encode_spans, [span(attributes=bad), span(SURROGATE)])
        encoded(encode_logs, [record(attributes=bad), record(object())])
        encoded(
            encode_metrics, collection(gauge(point(1, bad), point("1")), points.Metric("a", "", "", None))
        )
    assert caplog.records == []
