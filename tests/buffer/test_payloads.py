"""Whatever a push accepts comes back equal, from either tier."""

import collections
import decimal
import enum
import json
import pickle
from datetime import UTC, datetime, timedelta, timezone

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spillq import BufferFull, InvalidEntry, RetryBuffer
from tests.support import assert_balanced, drain, noise, number_of


class Level(enum.IntEnum):
    HIGH = 3


class Colour(enum.StrEnum):
    RED = "red"


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


EQUAL = [
    b"",
    b"\xc1\x00 not msgpack",
    pickle.dumps(print),
    bytearray(b"array"),
    memoryview(b"view"),
    "",
    0,
    False,
    [],
    {},
    -0.5,
    "lone \udc80 surrogate",
    {"\ud83d\ude00": None, 1: 2, None: 3, 2.5: b"x", b"k": [bytearray(b"v")]},
    [2**128 - 1, -(2**127), 2**64, 2**64 - 1, -(2**63) - 1],
    {2**100: datetime(1, 1, 2, tzinfo=UTC)},
    datetime(2027, 1, 2, 3, 4, 5, 678901, tzinfo=timezone(timedelta(hours=5, minutes=30))),
    [Level.HIGH, Colour.RED, collections.OrderedDict(a=1), collections.Counter("aab")],
    [msgpack.ExtType(113, b"mine"), msgpack.Timestamp(2**40, 1)],
    nested(200),
]


@pytest.mark.parametrize("where", ["memory", "disk", "restart"])
def test_values_come_back_equal(open_buffer, where):
    buffer = open_buffer()
    for value in EQUAL:
        buffer.push(value)
    buffer.push_many([*EQUAL, (1, (2, 3))])
    if where == "disk":
        buffer.flush()
    elif where == "restart":
        buffer.close()
        buffer = open_buffer()
    assert [buffer.pop() for _ in EQUAL] == EQUAL
    assert drain(buffer) == [*EQUAL, [1, [2, 3]]]


TEXT = st.text(st.characters(exclude_categories=()), max_size=8)
KEYS = st.none() | st.booleans() | st.integers() | TEXT | st.binary(max_size=8)
SCALARS = KEYS | st.floats(allow_nan=False) | st.datetimes(timezones=st.just(UTC))
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=12)


@settings(max_examples=200)
@given(VALUES.filter(lambda value: value is not None))
def test_any_msgpack_value_comes_back_equal(value):
    with RetryBuffer.in_memory() as buffer:
        buffer.push(value)
        assert buffer.pop() == value


def cycle():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: None, "None"),
        (lambda: {1, 2}, "set"),
        (lambda: [decimal.Decimal(1)], "Decimal"),
        (lambda: datetime(2027, 1, 2), "time zone"),
        (lambda: {(1, 2): 3}, "map key"),
        (cycle, "recursion"),
        (lambda: nested(1025), "recursion"),
    ],
)
def test_what_cannot_come_back_is_refused(make, named):
    buffer = RetryBuffer.in_memory()
    with pytest.raises(InvalidEntry, match=named):
        buffer.push(make())
    with pytest.raises(InvalidEntry, match=named):
        buffer.push_many([b"fine", make()])
    assert len(buffer) == 0


def test_the_deepest_nesting_that_is_accepted_comes_back():
    buffer = RetryBuffer.in_memory()
    accepted = 0
    for depth in range(500, 1030):  # the limit is near 511 or 1024, by the version of msgpack
        try:
            buffer.push(nested(depth))
        except InvalidEntry:
            break
        accepted += 1
    assert len(drain(buffer)) == accepted > 0


@pytest.mark.parametrize(
    "labels",
    [
        {"key": 5},
        {"key": "k" * 70_000},
        {"attrs": {"a": 1}},
        {"attrs": {"a": []}},
        {"attrs": "a"},
        {"events": -1},
    ],
)
def test_bad_labels_are_refused(labels):
    with pytest.raises(InvalidEntry, match=next(iter(labels))):
        RetryBuffer.in_memory().push(b"x", **labels)


def test_push_many_refuses_a_single_payload():
    with pytest.raises(InvalidEntry, match="list of payloads"):
        RetryBuffer.in_memory().push_many(b"abc")


def test_a_later_change_does_not_reach_the_buffer():
    buffer = RetryBuffer.in_memory()
    value, raw, attrs = {"a": [1]}, bytearray(b"abc"), {"tenant": "a"}
    buffer.push(value, attrs=attrs)
    buffer.push(raw)
    value["a"].append(2)
    raw[0] = 0
    attrs["tenant"] = "b"
    assert [(e.payload, e.attrs) for e in buffer.entries()] == [({"a": [1]}, {"tenant": "a"}), (b"abc", {})]


def test_entries_are_identical_after_a_restart(open_buffer):
    with open_buffer() as buffer:
        buffer.push({"n": 1}, key="k\udc80", attrs={"tenant": "ü\udc80"}, events=7)
        buffer.push_many([b"a", "b"], attrs={"x": "y"}, events=0)
        before = list(buffer.entries())
    assert (before[0].key, before[0].attrs, before[0].events) == ("k\udc80", {"tenant": "ü\udc80"}, 7)
    assert list(open_buffer().entries()) == before


class JsonCodec:
    def encode(self, value):
        return json.dumps(value).encode()

    def decode(self, stored):
        return json.loads(stored)


@pytest.mark.parametrize("take", ["pop", "pop_many", "lease", "single leases"])
def test_an_entry_that_the_codec_rejects_becomes_a_dead_letter(open_buffer, take):
    with open_buffer() as plain:
        plain.push_many([b"{", b"1", b"2", b"{", b"{", b"3"])
    buffer = open_buffer(codec=JsonCodec())
    buffer.push({"typed": True})
    buffer.flush()
    if take == "pop":
        values = list(iter(buffer.pop, None))
    elif take == "pop_many":
        values = drain(buffer)
    else:
        values = []
        while lease := buffer.lease(500 if take == "lease" else 1):
            values += [entry.payload for entry in lease.entries]
            lease.ack()
    assert values == [1, 2, 3, {"typed": True}]
    stats = assert_balanced(buffer)
    assert (stats.consumed, stats.dead_entries, stats.dropped_entries) == (4, 3, 0)
    letters = [(letter.payload, letter.reason, letter.problem[:18]) for letter in buffer.dead_letters]
    assert letters == [(b"{", "the codec rejected it with JSONDecodeError", "Expecting property")] * 3


@pytest.mark.parametrize("count", [1, 500])
def test_a_rollback_finds_all_that_a_newer_codec_rejected(open_buffer, count):
    class Stricter(JsonCodec):
        def decode(self, stored):
            return json.loads(stored)["region"]

    values = [{"n": number} if number % 100 else {"region": "eu"} for number in range(10_000)]
    with open_buffer(codec=JsonCodec()) as before:
        before.push_many(values)
    with open_buffer(codec=Stricter()) as deployed:
        take = deployed.pop if count == 1 else lambda: deployed.pop_many(count) or None
        assert list(iter(take, None))
        assert assert_balanced(deployed).consumed == 100
    rolled_back = open_buffer(codec=JsonCodec())
    assert rolled_back.dead_letters.requeue() == 9900
    assert drain(rolled_back) == [value for value in values if "n" in value]


@pytest.mark.parametrize("every", [1, 2, 10])
def test_rejected_entries_are_not_lost_in_a_lane_that_is_at_its_limit(open_buffer, clock, every):
    class Picky:
        encode = bytes

        def decode(stored):
            return stored if number_of(stored) % every else 1 / 0

    options, count = {"max_disk_bytes": "4MiB", "when_full": "raise", "clock": clock}, 0
    with open_buffer(**options) as before, pytest.raises(BufferFull):
        for count in range(10_000):
            before.push(noise(count, 1000))
    with open_buffer(codec=Picky, **options) as deployed:
        taken = drain(deployed)
    rolled_back = open_buffer(clock=clock)
    found = [*taken, *drain(rolled_back), *(letter.payload for letter in rolled_back.dead_letters)]
    assert sorted(map(number_of, found)) == list(range(count))


def test_a_pending_entry_that_the_codec_would_reject_is_shown_as_stored(open_buffer):
    with open_buffer() as plain:
        bad, _ = plain.push_many([b"{", b"1"]).ids
    buffer = open_buffer(codec=JsonCodec())
    assert [entry.payload for entry in buffer.entries()] == [b"{", 1]
    assert buffer.get(bad).payload == b"{"


def test_a_long_run_of_rejected_entries_does_not_overflow_the_stack(open_buffer):
    with open_buffer() as plain:
        plain.push_many([b"{"] * 3000 + [b"1"])
    assert open_buffer(codec=JsonCodec()).pop() == 1


def test_a_codec_that_cannot_encode_refuses_the_push():
    with pytest.raises(InvalidEntry, match="codec"):
        RetryBuffer.in_memory(codec=JsonCodec()).push({1, 2})
