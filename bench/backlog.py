"""Fill a backlog, then drain it

The backlog is 80 MiB, five times the default memory limit, unless the row says otherwise. A cycle is one
entry in and out. A peer that would need more than a few seconds gets a shorter backlog of the same
payloads, which favours it. spillq's `close` is timed and the peers' is not.

A backlog that drains within `sync_interval` is deleted before it is fsynced. The 800 MiB rows last long
enough to pay for that fsync, which lmdb-queue never makes; the raw write shows what the disk allows.
The limit is a locked deque for small entries. For large ones it is a checksummed file that is never synced.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from bench import limits, queues
from bench.harness import Comparison, Contender, Stopwatch, compare
from bench.payloads import payloads
from bench.queues import fill_and_drain
from spillq import RetryBuffer

BACKLOG = 80 << 20
KINDS = {"log": "log-like", "random": "incompressible"}


def in_batches(items: Sequence[object], **settings: object) -> Contender:
    def contender(directory: Path, watch: Stopwatch) -> int:
        buffer = RetryBuffer(directory, **settings)
        count = 0
        with watch:
            for start in range(0, len(items), 500):
                buffer.push_many(items[start : start + 500])
            while lease := buffer.lease():
                count += len(lease.payloads)
                lease.ack()
            buffer.close()
        assert count == len(items)
        return count

    return contender


def _everyone(items: list[bytes]) -> dict[str, Contender]:
    return {
        "spillq": fill_and_drain(queues.spillq(), items),
        "queuelib": fill_and_drain(queues.queuelib_fifo, items),
        "lmdb-queue": fill_and_drain(queues.lmdb_queue(), items[:20_480]),
        "leanqueue": fill_and_drain(queues.leanqueue, items[:1_280]),
        "persist-queue": fill_and_drain(queues.persist_queue, items[:1_280]),
        "diskcache": fill_and_drain(queues.diskcache_deque, items[:2_500]),
        "raw write and fsync": queues.raw_file(items),
    }


def run(scale: float) -> Iterator[Comparison]:
    for kind, name in KINDS.items():
        items = payloads(kind, 160, int(BACKLOG * scale) // 160)
        contenders = _everyone(items) | {
            "batched": in_batches(items),
            "limit": fill_and_drain(limits.locked_deque, items),
        }
        single = compare(
            f"160 B {name}, `push` / `pop`", contenders, against="queuelib", target=4, unit="cycles/s"
        )
        batched = {"spillq": single.figures.pop("batched"), "queuelib": single.figures["queuelib"]}
        yield single
        yield Comparison(f"160 B {name}, `push_many` / `lease`", "cycles/s", batched, "queuelib", 10)
    for kind, name in KINDS.items():
        items = payloads(kind, 4096, int(BACKLOG * scale) // 4096)
        contenders = _everyone(items) | {"limit": fill_and_drain(limits.checksummed_file, items)}
        yield compare(f"4 KiB {name}", contenders, against="queuelib", target=1.25, unit="cycles/s")
    for size, times, (kind, name) in product((64 << 10, 1 << 20), (1, 10), KINDS.items()):
        items = payloads(kind, size, max(int(times * BACKLOG * scale) // size, 1))
        contenders = {
            "spillq": fill_and_drain(queues.spillq(), items),
            "lmdb-queue": fill_and_drain(queues.lmdb_queue(), items),
            "queuelib": fill_and_drain(queues.queuelib_fifo, items),
            "raw write and fsync": queues.raw_file(items),
            "limit": fill_and_drain(limits.checksummed_file, items),
        }
        work = f"{size >> 10:,} KiB {name}, {times * BACKLOG >> 20} MiB"
        yield compare(work, contenders, against="lmdb-queue", target=2, unit="cycles/s")
