"""What a seed stands for: settings, faults and entries."""

import math
from dataclasses import dataclass
from typing import NamedTuple

OUTAGES = (
    *("no connection", "time-out", "lost answer", "unknown error", "429 with Retry-After"),
    *(400, 400, 400, 401, 403, 404, 413, 429, 500, 502, 503),
)
POISONS = 400, 400, 403, 500, 502, "unknown error", "own Rejected"
TIMEOUT = 10.0  # the client's
SIZE_LIMIT = 6000
FEW_TRACKED = 8  # partitions, in place of 1,000
LONGEST_TICK = 20.0  # between pushes, once the faults have ended


class Outage(NamedTuple):
    start: float
    end: float
    kind: int | str
    tenants: frozenset[int]


@dataclass
class Scenario:
    tenants: int
    faults_end: float
    outages: list[Outage]
    retry_after: float
    poison: int | str | None
    poison_share: float
    longest_run: int
    stale_after: float
    is_strict: bool
    size_limit: float
    latency: float
    seconds_per_entry: float
    sender: str  # "whole", "by item" or "one by one"
    busy_share: float  # of the items of an answer, which get a 429
    backlog: int
    burst: int
    largest_entry: int  # that is good
    restarts: list[float]
    buffer: dict
    forwarder: dict
    is_crowded: bool = False  # more partitions are held up than the forwarder keeps track of

    @classmethod
    def choose(cls, rng):
        def sometimes(share, value, otherwise):
            return value if rng.random() < share else otherwise

        tenants, end = rng.choice([1, 1, 1, 2, 2, 3, 5, 20, 24]), rng.choice([30, 120, 600, 600, 3600])
        forwarder = {
            "batch_entries": rng.choice([5, 50, 500, 500]),
            "linger": rng.choice([0, 0.05, 1]),
            "order": sometimes(0.2, "memory_first", "oldest_first"),
            "concurrency": sometimes(0.3, rng.choice([2, 4]), 1),
            "partitions": sometimes(0.12, False, True),
            "backoff_base": 0.5,
            "backoff_max": rng.choice([10, 30, 30]),
            "auth_probe_interval": 60,
        }
        sender = rng.choice(["whole", "whole", "whole", "by item", "one by one"])
        scenario = cls(
            tenants=tenants,
            faults_end=end,
            outages=[it for _ in range(rng.choice([0, 1, 1, 2, 3])) for it in _outages(rng, tenants, end)],
            retry_after=rng.choice([1, 20, 120]),
            poison=sometimes(0.45, rng.choice(POISONS), None),
            poison_share=rng.choice([0.002, 0.01]),
            longest_run=rng.choice([1, 1, 3, 40]),
            stale_after=sometimes(0.25, rng.choice([200, 400]), math.inf),
            is_strict=rng.random() < 0.3,
            size_limit=sometimes(0.2, SIZE_LIMIT, math.inf),
            latency=rng.choice([0.002, 0.05, 0.05, 0.5]),
            seconds_per_entry=sometimes(0.15, 0.3, 0),
            sender=sender,
            busy_share=sometimes(0.4, 0.2, 0) if sender == "by item" else 0,
            backlog=rng.choice([0, 0, 20, 300, 1000]),
            burst=rng.choice([1, 4, 30]),
            largest_entry=rng.choice([100, 1000]),
            restarts=sorted(rng.uniform(0, end) for _ in range(rng.choice([0, 0, 1, 3]))),
            buffer={
                "max_memory_bytes": rng.choice(["16KiB", "64KiB", "16MiB"]),
                "sync_interval": rng.choice([1, None, None]),
                "max_attempts": rng.choice([2, 5]),
            },
            forwarder=forwarder,
        )
        scenario.is_strict &= scenario.keeps_order
        scenario.is_crowded = tenants > FEW_TRACKED and forwarder["partitions"] and rng.random() < 0.25
        if scenario.poison == 502:  # each entry of a run takes minutes
            scenario.longest_run = min(scenario.longest_run, 3)
        if tenants > 1 and not forwarder["partitions"]:  # each entry takes a request
            scenario.backlog, scenario.burst = min(scenario.backlog, 300), min(scenario.burst, 4)
            scenario.latency, scenario.seconds_per_entry = min(scenario.latency, 0.05), 0
        return scenario

    @property
    def keeps_order(self):
        settings = self.forwarder
        return settings["order"] == "oldest_first" and settings["concurrency"] == 1 and not self.busy_share

    def partition_of(self, tenant):
        return tenant if self.forwarder["partitions"] else 0

    def __str__(self):
        outages = [f"{it.start:.1f}-{it.end:.1f} {it.kind} {sorted(it.tenants)}" for it in self.outages[:8]]
        return str(vars(self) | {"outages": outages})


def _outages(rng, tenants, end):
    """One outage, or one that flaps."""
    kind = rng.choice(OUTAGES)
    hit = frozenset(rng.sample(range(tenants), rng.choice([tenants, tenants, 1, rng.randint(1, tenants)])))
    start = rng.choice([0, rng.uniform(0, 3), rng.uniform(0, end)])
    stop = rng.choice([end, rng.uniform(start, end)])
    if rng.random() < 0.7:
        return [Outage(start, stop, kind, hit)]
    down, up, flaps = rng.choice([0.3, 3, 40]), rng.choice([0.1, 1, 10]), []
    while start < stop and len(flaps) < 30:
        flaps.append(Outage(start, min(start + rng.expovariate(1 / down), stop), kind, hit))
        start = flaps[-1].end + rng.expovariate(1 / up)
    return flaps
