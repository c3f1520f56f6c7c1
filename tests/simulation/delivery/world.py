"""Runs one seed: pushes, restarts, sends and lets time pass, and shows it all to the oracle."""

import asyncio
import logging
import math
import os
import tempfile
from collections import Counter
from contextlib import nullcontext
from random import Random
from unittest import mock

from spillq import RetryBuffer
from tests.simulation.delivery.blame import Blame
from tests.simulation.delivery.books import Books
from tests.simulation.delivery.lockstep import Clock, Loop, Spinning, do_chores, no_worker_thread
from tests.simulation.delivery.pace import Pace
from tests.simulation.delivery.receiver import Receiver
from tests.simulation.delivery.records import Entry, Request
from tests.simulation.delivery.scenario import FEW_TRACKED, LONGEST_TICK, SIZE_LIMIT, Scenario

_TICKS = 30  # pushes, while the faults last
_MOST_REQUESTS = 30_000
# For a partition that is forgotten, the docs promise only that it is found again.
_NEVER_EXCUSED = "lost", "repeated", "mixed-batch", "not-drained", "endless", "spinning", "unexpected-error"
_DRAIN_TIMES = (100, "100 s"), (600, "10 minutes"), (3600, "an hour"), (math.inf, "more than an hour")
_SCRATCH = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # where an fsync costs nothing


def _number_in(payload):
    return int(payload[:8])


class _Alarm(logging.Handler):
    def __init__(self, report):
        super().__init__()
        self._report = report

    def emit(self, record):
        if record.exc_info or any(it in record.getMessage() for it in ("unexpected", "callback raised")):
            self._report("unexpected-error", self.format(record))


class World:
    def __init__(self, seed, forwarder_class):
        self.scenario = scenario = Scenario.choose(Random(seed))
        self.violations, self.requests, self.counts = {}, [], Counter()
        self._forwarder_class = forwarder_class
        self._rng, self._jitter = Random(f"pushes {seed}"), Random(f"jitter {seed}")
        self._clock = Clock()
        self._receiver = Receiver(scenario, Random(f"answers {seed}"))
        self._books = Books(scenario, self._report)
        self._blame = Blame(scenario, self._receiver, self._report, self.counts)
        self._pace = Pace(scenario, self._receiver, self._books, self._report)
        self._under_way = {}
        self._poison_left = Counter()  # of a run, by tenant

    def _report(self, kind, message):
        if self.scenario.is_crowded and kind not in _NEVER_EXCUSED:
            return
        if not self.violations:  # what follows from the first would only mislead
            self.violations[kind] = f"at {self._clock.now:.3f}: {message}"

    def run(self):
        logger, alarm = logging.getLogger("spillq"), _Alarm(self._report)
        logger.addHandler(alarm)
        crowding = mock.patch("spillq._delivery.picking.MOST_PARTITIONS", FEW_TRACKED)
        with (
            tempfile.TemporaryDirectory(dir=_SCRATCH) as self._directory,
            no_worker_thread(),
            crowding if self.scenario.is_crowded else nullcontext(),
        ):
            self._loop = Loop(self._clock)
            try:
                self._loop.run_until_complete(self._live())
            except Spinning as error:
                self._report("spinning", error)
                self._loop.run_until_complete(self._stop())
            finally:
                self._loop.close()
                logger.removeHandler(alarm)

    async def _live(self):
        scenario, rng = self.scenario, self._rng
        self._open()
        self._push(rng.choices(range(scenario.tenants), k=scenario.backlog))
        self._start()
        ticks = [(rng.uniform(0, scenario.faults_end), False) for _ in range(_TICKS)]
        for at, is_restart in sorted(ticks + [(at, True) for at in scenario.restarts]):
            await self._pass_time(at)
            if is_restart:
                await self._restart()
            else:
                self._push(rng.choices(range(scenario.tenants), k=rng.randint(1, scenario.burst)))
        await self._pass_time(scenario.faults_end)
        await self._recover()
        await self._stop()
        self._open()
        self._buffer.close()

    async def _recover(self):
        """The outages are over, and no more bad entries come. Good ones do."""
        scenario, began, first = self.scenario, self._clock.now, len(self.requests)
        backlog, known = [it for it in self._books.entries if not it.end], len(self._books.entries)
        allowed, tick = self._pace.time_to_drain(began), 1.0
        while (backlog := [it for it in backlog if not it.end]) and not self.violations:
            # Each send of the backlog may wait its turn behind one of each partition.
            sending = sum(it.ended - it.began for it in self.requests[first:] if it.entries[0].number < known)
            if self._clock.now - began > allowed + 2 * sending + scenario.tenants * 2 * scenario.latency:
                numbers = [entry.number for entry in backlog]
                self._report("not-drained", f"{len(numbers)} left after {allowed:.0f} s: {numbers[:8]}")
            self._push(sorted({self._rng.randrange(scenario.tenants), *(it.tenant for it in backlog)}))
            await self._pass_time(self._clock.now + tick)
            tick = min(2 * tick, LONGEST_TICK)
        took = self._clock.now - began
        self.counts["seeds that drained in " + next(n for s, n in _DRAIN_TIMES if took <= s)] += 1

    def _push(self, tenants):
        scenario, rng, now = self.scenario, self._rng, self._clock.now
        for tenant in tenants:
            size, is_faulty = rng.randint(20, scenario.largest_entry), now < scenario.faults_end
            if scenario.poison and rng.random() < scenario.poison_share:
                self._poison_left[tenant] = rng.randint(1, scenario.longest_run)
            if is_faulty and rng.random() < 0.003:
                size += SIZE_LIMIT
            is_poison = is_faulty and self._poison_left[tenant] > 0
            self._poison_left[tenant] -= is_poison
            entry = Entry(len(self._books.entries), tenant, size, is_poison, now, self._pace.idle)
            self._books.pushed(entry)
            attrs = {"tenant": str(tenant)} if tenant else None
            self._buffer.push(b"%8d" % entry.number + rng.randbytes(size - 8), attrs=attrs)
        do_chores(self._buffer)
        self.counts["pushes onto a backlog on disk"] += bool(self._buffer.stats().disk_entries)

    async def _pass_time(self, end):
        clock = self._clock
        while True:
            await self._loop.stillness()
            if due := [it for it in self._under_way if it.ended <= clock.now]:
                for request in due:  # together, so that one is settled while the next batch is read
                    self._under_way.pop(request).set_result(None)
                continue
            if (start := clock.now) >= end or self.violations:
                return
            clock.advance_towards(min([end, *(it.ended for it in self._under_way)]))
            if not self._under_way:
                self._pace.waited(start, clock.now)

    async def _send(self, batch):
        entries = [self._books.entries[_number_in(payload)] for payload in batch.payloads]
        request = Request(self.scenario.partition_of(entries[0].tenant), entries, self._clock.now)
        self._receiver.answer(request)
        if not self.violations:
            self.requests.append(request)
        if len(self.requests) > _MOST_REQUESTS:
            self._report("endless", f"{_MOST_REQUESTS} requests")
        self._books.began(request)
        self._pace.began(request)
        answered = self._under_way[request] = self._loop.create_future()
        try:
            await answered
        except asyncio.CancelledError:
            self._under_way.pop(request, None)
            self._books.abandoned(request)
            raise
        self.counts[f"answers: {request.failure or 'ok'}"] += 1
        self.counts["partial answers"] += bool(request.taken and request.failure)
        for judge in self._books, self._blame, self._pace:
            judge.answered(request)
        if self.scenario.sender == "one by one" and request.taken:
            await batch.ack(entries=batch.entries[: len(request.taken)])
        return self._receiver.outcome(request)

    def _on_dead_letter(self, letter):
        entry = self._books.entries[_number_in(letter.payload)]
        self._blame.died(entry, self._clock.now)
        self._books.died(entry)
        self._pace.died(entry)

    def _open(self):
        settings = self.scenario.buffer | {"clock": self._clock, "handle_sigterm": False}
        buffer = self._buffer = RetryBuffer(self._directory, **settings)
        held = buffer.entries(), buffer.dead_letters
        self._books.reopened(*([_number_in(entry.payload) for entry in it] for it in held))

    def _start(self):
        hooks = {"on_dead_letter": self._on_dead_letter, "random": self._jitter.random}
        self._forwarder = self._forwarder_class(self._buffer, self._send, **hooks, **self.scenario.forwarder)

    async def _stop(self):
        self._forwarder.pause()
        await self._forwarder.close(0)
        await self._loop.stillness()
        self._buffer.close()

    async def _restart(self):
        self.counts["restarts during a send" if self._under_way else "restarts"] += 1
        await self._stop()
        for judge in self._books, self._blame, self._pace:
            judge.restarted()
        self._open()
        self._start()
