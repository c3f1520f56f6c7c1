"""Taking single partitions, mixed at random with everything else, beside a plain list of what is queued."""

from random import Random

import pytest

from spillq import Lease, RetryBuffer
from spillq._buffer import Consumer, LeaseState, Scan, Wanted
from spillq._format.chunk import END, START
from spillq._format.payload import pack
from spillq._platform.waking import ThreadWaker, complete
from spillq.testing import FakeClock
from tests.support import assert_balanced

TENANTS = "abcde"


class World:
    def __init__(self, rng, directory):
        self.rng, self.directory, self.clock = rng, directory, FakeClock()
        self.memory = rng.choice(["24KiB", "100KiB", "4MiB"])
        self.tenant_of, self.ids, self.queued, self.delayed, self.dead = {}, {}, set(), set(), set()
        self.open()

    def open(self):
        self.leases = []
        settings = {"max_memory_bytes": self.memory, "max_disk_bytes": "4MiB", "max_attempts": None}
        self.buffer = RetryBuffer(self.directory, clock=self.clock, **settings)
        self.consumer = Consumer(self.buffer)
        self.scans = {it: Scan(pack({"tenant": it})) for it in TENANTS} | {None: Scan()}
        for scan in self.scans.values():
            self.consumer.call(self.consumer.begin_scan, scan)

    def push(self):
        for _ in range(self.rng.choice([1, 10, 150])):
            number, tenant = len(self.tenant_of), self.rng.choice(TENANTS)
            self.tenant_of[number] = tenant
            key = str(number) if self.rng.random() < 0.1 else None
            self.ids[number] = self.buffer.push([number, "x" * 40], key, {"tenant": tenant}).id
            self.queued.add(number)

    def take_partition(self):
        tenant, count = self.rng.choice([*TENANTS, None]), self.rng.choice([1, 7, 60])
        wanted = Wanted(self.scans[tenant], START, END, count, 1 << 20, excluded={pack({"tenant": "a"})})
        while True:
            taken, waker = LeaseState(), ThreadWaker()
            found = complete(self.consumer.drive(self.consumer.take(taken, wanted), waker))
            if found.chunks or found.is_exhausted:
                break
        others = (self.tenant_of[it] for it in sorted(self.queued) if self.tenant_of[it] != "a")
        tenant = tenant or next(others, None)
        expected = [it for it in sorted(self.queued) if self.tenant_of[it] == tenant][:count]
        self.hold(Lease(self.buffer, taken, found.chunks), expected)

    def lease(self):
        count = self.rng.choice([1, 30])
        self.hold(self.buffer.lease(count, expires_after=None), sorted(self.queued)[:count])

    def hold(self, lease, expected):
        assert [(it.payload[0], it.id) for it in lease] == [(it, self.ids[it]) for it in expected]
        self.queued -= set(expected)
        if expected:
            self.leases.append((lease, expected))

    def settle(self):
        if not self.leases:
            return
        lease, numbers = self.leases.pop(self.rng.randrange(len(self.leases)))
        part = numbers if self.rng.random() < 0.6 else self.rng.sample(numbers, (len(numbers) + 1) // 2)
        entries = None if part is numbers else [self.ids[it] for it in part]
        way = self.rng.choices(["ack", "release", "fail", "delay", "dead"], [10, 4, 1, 1, 1])[0]
        if way in ("ack", "release"):
            assert getattr(lease, way)(entries=entries) == len(part)
        elif way == "dead":
            assert lease.dead_letter("no", entries=entries) == len(part)
        else:
            assert lease.fail("no", 0.9 if way == "delay" else 0, entries=entries) == len(part)
        {"ack": set(), "delay": self.delayed, "dead": self.dead}.get(way, self.queued).update(part)
        if rest := [it for it in numbers if it not in part]:
            self.leases.append((lease, rest))

    def pop(self):
        expected = sorted(self.queued)[: self.rng.choice([1, 5])]
        assert [self.buffer.pop("oldest_first")[0] for _ in expected] == expected
        self.queued -= set(expected)

    def discard(self):
        if self.queued:
            number = self.rng.choice(sorted(self.queued))
            assert self.buffer.get(self.ids[number]).payload[0] == number
            assert self.buffer.discard(self.ids[number])
            self.queued.remove(number)

    def wait(self):
        self.clock.advance(1)
        self.queued |= self.delayed
        self.delayed.clear()

    def sync(self):
        self.rng.choice([self.buffer.sync, self.buffer.flush])()

    def pending(self):
        return sorted(self.queued | self.delayed | {it for _, numbers in self.leases for it in numbers})

    def check(self):
        assert [entry.payload[0] for entry in self.buffer.entries()] == self.pending()
        assert {letter.payload[0] for letter in self.buffer.dead_letters} == self.dead
        assert not assert_balanced(self.buffer).dropped.keys() - {"discarded"}

    def restart(self):
        self.queued = set(self.pending()) - self.delayed
        self.buffer.close()
        self.open()


@pytest.mark.parametrize("seed", range(6))
def test_partitions_leave_in_order_and_the_rest_stays_whole(tmp_path, seed):
    world = World(rng := Random(seed), tmp_path / "buffer")
    weights = {"push": 8, "take_partition": 14, "lease": 2, "settle": 16, "pop": 2, "discard": 1, "wait": 3}
    weights |= {"sync": 2, "check": 1, "restart": 0.7}
    try:
        for step in rng.choices(list(weights), list(weights.values()), k=300):
            getattr(world, step)()
        world.restart()
        world.check()
    finally:
        world.buffer.close()
