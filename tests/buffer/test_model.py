"""The buffer against a plain reference model, with tiny blocks and segments."""

import math
import os
import shutil
import tempfile
from dataclasses import dataclass
from unittest import mock

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from spillq import RetryBuffer
from spillq._buffer.state.budget import DiskBudget
from spillq._format.chunk import ENTRY_OVERHEAD, LABEL_OVERHEAD
from spillq.testing import FakeClock
from tests.support import assert_balanced

MEMORY = 1500
MAX_ATTEMPTS = 3
ORDERS = st.sampled_from(["memory_first", "oldest_first"])
PICK = st.integers(0, 1000)


def tiny_sizes(budget):
    budget.segment_bytes, budget.batch_cost, budget.block_cost, budget.read_cost = 48 << 10, 700, 300, 400


@dataclass(eq=False)
class Item:
    id: str
    payload: bytes
    key: str | None
    in_memory: bool = True
    lease: object = None
    attempts: int = 0
    not_before: float = 0.0

    @property
    def cost(self):
        return len(self.payload) + ENTRY_OVERHEAD + (len(self.key) + LABEL_OVERHEAD if self.key else 0)


class BufferMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.patch = mock.patch.object(DiskBudget, "_set_sizes", tiny_sizes)
        self.patch.start()
        self.directory = tempfile.mkdtemp()
        self.clock = FakeClock()
        self.items = []  # pending, oldest first
        self.dead = []
        self.leases = {}  # to the time at which each expires
        self.issued = set()
        self.count = 0
        self.buffer = None

    @initialize(
        ratio=st.sampled_from([0, 0.3, 0.5, 1]),
        interval=st.sampled_from([None, 0, 1]),
    )
    def start(self, ratio, interval):
        self.ratio = ratio
        self.options = {"flush_ratio": ratio, "sync_interval": interval}
        self.open()

    def open(self):
        self.buffer = RetryBuffer(
            self.directory,
            max_memory_bytes=MEMORY,
            max_attempts=MAX_ATTEMPTS,
            clock=self.clock,
            **self.options,
        )

    def teardown(self):
        if self.buffer is not None:
            self.buffer.close()
        self.patch.stop()
        shutil.rmtree(self.directory)

    def resident(self):
        return [item for item in self.items if item.in_memory and item.lease is None]

    def spill(self, cost):
        last = None
        for item in self.resident():
            if cost > 0:
                cost -= item.cost
                last = item
        for item in self.items[: self.items.index(last) + 1] if last else ():
            item.in_memory = False

    def admit(self, item):
        excess = sum(other.cost for other in self.resident()) + item.cost - MEMORY
        if excess > 0:
            self.spill(max(excess, math.ceil(self.ratio * MEMORY)))
        assert item.id not in self.issued
        self.issued.add(item.id)
        self.items.append(item)

    def follow_tiers(self):
        """After a batch or a return, how much spills is the buffer's choice; that it is the oldest is not."""
        self.buffer.sync()
        stats = self.buffer.stats()
        resident = self.resident()
        assert stats.memory_entries <= len(resident)
        self.spill(sum(item.cost for item in resident[: len(resident) - stats.memory_entries]))

    def available(self, order):
        ready = [i for i in self.items if i.lease is None and i.not_before <= self.clock.monotonic()]
        return sorted(ready, key=lambda item: not item.in_memory) if order == "memory_first" else ready

    def payload(self, size):
        self.count += 1
        return b"%d." % self.count + b"x" * size

    def come_back(self, items):
        for item in items:
            item.lease = None
        if sum(item.cost for item in self.resident()) > MEMORY:
            self.follow_tiers()

    @rule(
        sizes=st.lists(st.integers(0, 400), min_size=1, max_size=6), key=st.sampled_from([None, None, *"abc"])
    )
    def push(self, sizes, key):
        for size in sizes:
            payload = self.payload(size)
            result = self.buffer.push(payload, key=key)
            holder = next((item for item in self.items if key and item.key == key), None)
            assert result.duplicate == (holder is not None)
            assert not result.dropped
            if holder:
                assert result.id == holder.id
            else:
                self.admit(Item(result.id, payload, key))

    @rule(sizes=st.lists(st.integers(0, 100), max_size=20))
    def push_many(self, sizes):
        payloads = [self.payload(size) for size in sizes]
        ids = self.buffer.push_many(payloads).ids
        assert self.issued.isdisjoint(ids)
        self.issued.update(ids)
        self.items += [Item(id_, payload, None) for id_, payload in zip(ids, payloads, strict=True)]
        self.follow_tiers()

    @rule(orders=st.lists(ORDERS, min_size=1, max_size=5), push_between=st.booleans())
    def pop(self, orders, push_between):
        for order in orders:
            expected = self.available(order)[:1]
            assert self.buffer.pop(order) == (expected[0].payload if expected else None)
            self.items = [item for item in self.items if item not in expected]
            if push_between:
                self.push([5], None)
            assert len(self.buffer) == len(self.items)

    @rule(count=st.integers(0, 12), order=ORDERS)
    def pop_many(self, count, order):
        expected = self.available(order)[:count]
        assert self.buffer.pop_many(count, order) == [item.payload for item in expected]
        self.items = [item for item in self.items if item not in expected]

    @rule(
        count=st.integers(1, 12), size=st.integers(1, 2000), order=ORDERS, seconds=st.sampled_from([5, 500])
    )
    def lease(self, count, size, order, seconds):
        expected, room = [], size
        for item in self.available(order)[:count]:
            room -= len(item.payload)
            if expected and room < 0:
                break
            expected.append(item)
        self.hold(self.buffer.lease(count, size, 0, seconds, order), expected, seconds)

    @precondition(lambda self: self.items)
    @rule(picks=st.lists(PICK, min_size=1, max_size=4))
    def lease_by_id(self, picks):
        chosen = [self.items[pick % len(self.items)] for pick in picks]
        expected = [item for item in self.items if item in chosen and item.lease is None]
        self.hold(self.buffer.lease(ids=[item.id for item in chosen], expires_after=50), expected, 50)

    def hold(self, lease, expected, seconds):
        assert [(e.id, e.payload, e.attempts) for e in lease.entries] == [
            (item.id, item.payload, item.attempts) for item in expected
        ]
        for item in expected:
            item.lease = lease
        if lease:
            self.leases[lease] = self.clock.monotonic() + seconds

    @precondition(lambda self: self.leases)
    @rule(
        pick=PICK,
        how=st.sampled_from(["ack", "release", "fail", "delay", "dead_letter"]),
        mask=st.none() | st.integers(0, 4095),
    )
    def settle(self, pick, how, mask):
        lease = list(self.leases)[pick % len(self.leases)]
        part = None if mask is None else [e for n, e in enumerate(lease.entries) if mask >> n & 1]
        ids = {entry.id for entry in (lease.entries if part is None else part)}
        items = [item for item in self.items if item.lease is lease and item.id in ids]
        buried = []
        if how in ("fail", "delay"):
            count = lease.fail("no", 7 if how == "delay" else None, entries=part)
            for item in items:
                item.attempts += 1
                item.not_before = self.clock.monotonic() + 7 if how == "delay" else 0.0
            buried = [item for item in items if item.attempts >= MAX_ATTEMPTS]
        elif how == "dead_letter":
            count, buried = lease.dead_letter("no", entries=part), items
        else:
            count = getattr(lease, how)(entries=part)
        assert count == len(items)
        self.dead += buried
        self.items = [item for item in self.items if item not in (items if how == "ack" else buried)]
        self.come_back(items)

    @precondition(lambda self: self.items)
    @rule(pick=PICK, discard=st.booleans())
    def get_or_discard(self, pick, discard):
        item = self.items[pick % len(self.items)]
        assert self.buffer.get(item.id).payload == item.payload
        if discard:
            assert self.buffer.discard(item.id) == (item.lease is None)
            if item.lease is None:
                self.items.remove(item)
                assert self.buffer.get(item.id) is None

    @rule()
    def scan(self):
        def state(item):
            if item.lease is not None:
                return "leased"
            return "delayed" if item.not_before > self.clock.monotonic() else "queued"

        assert [(e.id, e.payload, e.key, e.attempts, e.state) for e in self.buffer.entries()] == [
            (item.id, item.payload, item.key, item.attempts, state(item)) for item in self.items
        ]
        assert [(d.id, d.payload) for d in self.buffer.dead_letters] == [(i.id, i.payload) for i in self.dead]

    @precondition(lambda self: self.dead)
    @rule(pick=PICK, requeue=st.booleans())
    def clear_dead_letter(self, pick, requeue):
        item = self.dead.pop(pick % len(self.dead))
        if requeue and not item.key:
            assert self.buffer.dead_letters.requeue([item.id]) == 1
            self.admit(Item(list(self.buffer.entries())[-1].id, item.payload, None))
        else:
            assert self.buffer.dead_letters.purge([item.id]) == 1

    @rule(seconds=st.sampled_from([0.5, 2, 6, 60]))
    def let_time_pass(self, seconds):
        self.clock.advance(seconds)
        now = self.clock.monotonic()
        self.come_back([i for i in self.items if i.lease is not None and self.leases[i.lease] <= now])

    @rule()
    def flush(self):
        assert not self.buffer.flush()
        for item in self.items:
            item.in_memory = False

    @rule()
    def reopen(self):
        assert not self.buffer.close()
        assert_balanced(self.buffer)
        self.leases.clear()
        for item in self.items:
            item.in_memory, item.lease = False, None
        self.open()
        assert self.buffer.stats().recovered == len(self.items) + len(self.dead)

    @invariant()
    def books_match(self):
        stats = assert_balanced(self.buffer)
        resident = self.resident()
        assert stats.memory_entries == len(resident)
        assert stats.memory_bytes == sum(item.cost for item in resident) <= MEMORY
        assert stats.leased_entries == sum(item.lease is not None for item in self.items)
        assert stats.disk_entries == len(self.items) - len(resident) - stats.leased_entries
        assert stats.dead_entries == len(self.dead)
        assert stats.dropped.keys() <= {"discarded", "purged"}
        assert stats.store_error is None


TestBufferMachine = BufferMachine.TestCase
TestBufferMachine.settings = settings(
    max_examples=int(os.environ.get("MODEL_EXAMPLES", 80)),
    stateful_step_count=60,
    suppress_health_check=list(HealthCheck),
)
