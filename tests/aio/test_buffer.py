import asyncio
import inspect
import threading

import pytest

from spillq import BufferClosed, ConfigError, RetryBuffer, SpillqError
from spillq._storage.lmdb.store import LmdbSession, LmdbStore
from spillq.aio import AsyncRetryBuffer
from spillq.testing import FakeClock
from tests.support import assert_balanced, noise


class SlowStore:
    """A real store that notes which threads call it, and waits while `open` is clear."""

    def __init__(self, directory):
        self._store = LmdbStore(directory)
        self.threads = set()
        self.open = threading.Event()
        self.open.set()

    def connect(self, name):
        store, session = self, self._store.connect(name)

        class Session:
            def __getattr__(self, name):
                if callable(found := getattr(session, name)):
                    store.threads.add(threading.current_thread())
                    assert store.open.wait(30)
                return found

        return Session()


def test_it_has_every_operation_of_the_blocking_buffer():
    def defaults(method):
        return [(each.name, each.default) for each in inspect.signature(method).parameters.values()]

    for name in (name for name in dir(RetryBuffer) if not name.startswith("_")):
        ours, theirs = getattr(AsyncRetryBuffer, name), getattr(RetryBuffer, name)
        if callable(theirs):
            assert defaults(ours) == defaults(theirs), name


async def test_a_whole_life_never_calls_the_store_on_the_loop(tmp_path):
    store, payloads = SlowStore(tmp_path), [noise(n, 200) for n in range(2000)]
    async with AsyncRetryBuffer(store=store, max_memory_bytes="64KiB") as buffer:
        ids = [(await buffer.push(payload)).id for payload in payloads[:1000]]
        await buffer.push_many(payloads[1000:])
        assert buffer.stats().disk_entries > 1000
        await buffer.sync()
        assert not await buffer.flush()
    async with AsyncRetryBuffer(store=store) as buffer:
        assert [entry.payload async for entry in buffer.entries()] == payloads
        assert (await buffer.get(ids[5])).payload == payloads[5]
        assert await buffer.discard(ids[0])
        async with await buffer.lease(3) as lease:
            assert await lease.save_progress(lease.entries[1], 7)
            await lease.dead_letter("bad", entries=lease.entries[0])
            await lease.fail("later", entries=lease.entries[1])
        assert [letter.id async for letter in buffer.dead_letters] == [ids[1]]
        assert (await buffer.dead_letters.requeue(), await buffer.dead_letters.count()) == (1, 0)
        popped = [await buffer.pop("oldest_first") for _ in range(1000)]
        assert popped + await buffer.pop_many(5000, "oldest_first") == [
            payloads[2],
            *payloads[4:],
            payloads[1],
        ]
        assert await buffer.pop() is None
        assert_balanced(buffer)
    assert store.threads and threading.current_thread() not in store.threads
    with pytest.raises(BufferClosed):
        await buffer.push(b"late")
    assert (await buffer.offer(b"late")).id == ""


async def test_keys_and_values_go_through_the_quick_path():
    buffer = AsyncRetryBuffer.in_memory()
    results = [await buffer.push({"n": n}, key=str(n % 50)) for n in range(100)]
    assert [result.duplicate for result in results] == [False] * 50 + [True] * 50
    assert [await buffer.pop() for _ in range(51)] == [{"n": n} for n in range(50)] + [None]


async def test_a_thread_wakes_a_waiting_lease_and_a_pop_a_waiting_push():
    buffer = AsyncRetryBuffer.in_memory(max_entries=1, when_full="block")
    waiting = asyncio.create_task(buffer.lease(wait=None))
    await asyncio.sleep(0)
    await asyncio.to_thread(buffer.blocking.push, 1)
    (await waiting).release()
    pushing = asyncio.create_task(buffer.push(2))
    await asyncio.sleep(0)
    assert not pushing.done()
    assert await buffer.pop() == 1
    await pushing
    assert await buffer.pop() == 2


@pytest.mark.parametrize("sync_interval", [0, 1])
@pytest.mark.parametrize("operation", ["pop", "pop_many", "lease"])
async def test_cancelling_at_every_wait_loses_nothing(tmp_path, operation, sync_interval):
    payloads, taken, cancelled = [noise(n, 100_000) for n in range(60)], [], 0
    with RetryBuffer(tmp_path) as earlier:
        earlier.push_many(payloads)

    async def take():
        if operation == "lease":
            async with await buffer.lease(30, None) as lease:
                taken.extend(lease.payloads)
        elif operation == "pop_many":
            taken.extend(await buffer.pop_many(30))
        else:
            taken.append(await buffer.pop())

    async with AsyncRetryBuffer(tmp_path, sync_interval=sync_interval) as buffer:
        waits = 0
        while len(buffer):
            routine = take()
            try:
                for _ in range(waits + 1):
                    future = routine.send(None)
                    await asyncio.wait([future])
                routine.throw(asyncio.CancelledError())
            except StopIteration:
                waits = 0
            except asyncio.CancelledError:
                waits, cancelled = waits + 1, cancelled + 1
            assert assert_balanced(buffer).leased_entries == 0
    assert cancelled
    assert taken == payloads


async def test_the_loop_runs_while_the_disk_hangs_and_cancelled_opens_and_closes_finish(tmp_path):
    store = SlowStore(tmp_path)
    buffer = AsyncRetryBuffer(store=store)

    async def cancel_while_it_hangs(routine):
        store.open.clear()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(routine, 0.02)
        store.open.set()

    await cancel_while_it_hangs(buffer.open())
    await buffer
    await buffer.push(b"kept")
    await cancel_while_it_hangs(buffer.flush())
    await buffer.push(b"too")
    await cancel_while_it_hangs(buffer.close())
    assert not await buffer.close()
    async with AsyncRetryBuffer.from_config({"buffer": {"directory": tmp_path}}) as again:
        assert await again.pop_many(5) == [b"kept", b"too"]


async def test_a_push_cancelled_while_it_waits_for_room_stores_nothing():
    buffer = AsyncRetryBuffer.in_memory(max_entries=1, when_full="block")
    await buffer.push(1)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(buffer.push(2), 0.01)
    assert await buffer.pop_many(5) == [1]
    assert assert_balanced(buffer).pushed == 1


async def test_misuse_is_explained(tmp_path):
    with pytest.raises(SpillqError, match="async with"):
        await AsyncRetryBuffer(tmp_path).push(b"x")
    with pytest.raises(ConfigError, match="flush_ratio"):
        await AsyncRetryBuffer(tmp_path, flush_ratio=2)


async def test_a_callback_that_blocks_leaves_no_write_to_the_loop(tmp_path, monkeypatch):
    loop_thread, writers = threading.current_thread(), []
    blocked, go_on, append = threading.Event(), threading.Event(), LmdbSession.append

    def on_drop(drop):
        if threading.current_thread() is not loop_thread:
            blocked.set()
            go_on.wait()

    def spy(*arguments, **options):
        writers.append(threading.current_thread())
        return append(*arguments, **options)

    monkeypatch.setattr(LmdbSession, "append", spy)
    clock = FakeClock()
    options = {"max_memory_bytes": "64KiB", "max_age": 10, "on_drop": on_drop, "clock": clock}
    async with AsyncRetryBuffer(tmp_path, **options) as buffer:
        try:
            await buffer.push(b"expires")
            clock.advance(11)
            assert await asyncio.to_thread(blocked.wait, 20)
            await buffer.push_many([bytes(1000)] * 500)
            await buffer.sync()
        finally:
            go_on.set()
    assert writers and loop_thread not in writers
