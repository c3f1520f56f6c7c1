import asyncio
import contextlib

import pytest

from spillq import Rejected, RetryBuffer, SpillqError, Unauthorized, Unavailable
from spillq.aio import AsyncForwarder, AsyncRetryBuffer
from spillq.testing import ScriptedSender, let_time_pass
from tests.support import assert_balanced


def awaited(sender):
    async def send(batch):
        await asyncio.sleep(0)
        return sender(batch)

    return send


async def test_it_follows_the_same_rules(tmp_path, clock):
    def answer(batch):
        if 10 in batch.payloads:
            raise Rejected("no")
        return 50 not in batch.payloads

    async def on_dead_letter(letter):
        await asyncio.sleep(0)
        dead.append((letter.payload, letter.attempts))

    sender, dead = ScriptedSender(Unavailable(retry_after=20), Unauthorized, then=answer), []
    async with AsyncRetryBuffer(tmp_path, clock=clock) as buffer:
        await buffer.push_many(range(100))
        await buffer.flush()
        async with AsyncForwarder(buffer, awaited(sender), on_dead_letter=on_dead_letter) as forwarder:
            await asyncio.to_thread(let_time_pass, forwarder, "1h")
            assert await forwarder.drain(10)
    assert [time - sender.times[0] for time in sender.times[:3]] == [0, 20, 80]
    assert sender.delivered == [n for n in range(100) if n not in (10, 50)]
    assert dead == [(10, 0), (50, 5)]


async def test_submit_and_partial_settling():
    async def send(batch):
        await batch.ack(entries=batch.entries[0])
        await batch.dead_letter("bad", entries=batch.entries[1])
        return "stored"

    async with AsyncForwarder(AsyncRetryBuffer.in_memory(), send, linger="1h") as forwarder:
        futures = [await forwarder.submit(n) for n in range(4)]
        futures.pop().cancel()
    receipts = [(receipt.outcome, receipt.value) for receipt in await asyncio.gather(*futures)]
    assert receipts == [("delivered", "stored"), ("dead", None), ("delivered", "stored")]
    assert forwarder.status().delivered_entries == 3


async def test_concurrent_sends_overlap_and_threads_may_push():
    together = asyncio.Barrier(3)
    buffer = RetryBuffer.in_memory()
    async with AsyncForwarder(
        buffer, lambda batch: together.wait(), concurrency=3, batch_entries=5
    ) as forwarder:
        await asyncio.to_thread(buffer.push_many, range(30))
        assert await forwarder.drain(20)


async def test_a_send_that_never_waits_does_not_starve_the_loop():
    buffer = AsyncRetryBuffer.in_memory()
    await buffer.push_many(range(100))
    async with AsyncForwarder(buffer, ScriptedSender(), batch_entries=1):
        await asyncio.sleep(0)
        assert len(buffer) == 99


async def test_close_cancels_a_hung_send_and_keeps_its_batch():
    cancelled = asyncio.Event()

    async def send(batch):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    buffer = AsyncRetryBuffer.in_memory()
    forwarder = AsyncForwarder(buffer, send)
    future = await forwarder.submit(1)
    assert not await forwarder.close(0.05)
    assert cancelled.is_set()
    assert (await future).outcome == "unsent"
    assert [(entry.state, entry.attempts) async for entry in buffer.entries()] == [("queued", 0)]
    await buffer.close()


async def test_a_cancellation_inside_send_is_only_a_failure(clock):
    buffer, sender = AsyncRetryBuffer.in_memory(clock=clock), ScriptedSender(asyncio.CancelledError)
    await buffer.push(1)
    async with AsyncForwarder(buffer, awaited(sender)) as forwarder:
        await asyncio.to_thread(let_time_pass, forwarder, 1)
        assert sender.batches == [[1], [1]]


@pytest.mark.parametrize("turns", range(12))
def test_ending_the_loop_at_any_point_loses_nothing(open_buffer, turns):
    async def main():
        forwarders.append(AsyncForwarder(buffer, awaited(sender), batch_entries=10, concurrency=2))
        for _ in range(turns):
            await asyncio.sleep(0)

    buffer, sender, forwarders = open_buffer(), ScriptedSender(), []
    buffer.push_many(range(100))
    if turns % 2:
        buffer.flush()
    asyncio.run(main())
    assert forwarders[0].closed
    assert assert_balanced(buffer).leased_entries == 0
    assert sorted(sender.delivered + buffer.pop_many(100)) == list(range(100))


def test_it_needs_a_running_loop():
    with pytest.raises(SpillqError, match="running event loop"):
        AsyncForwarder(RetryBuffer.in_memory(), print)


@pytest.mark.parametrize("uncancel", [False, True])
@pytest.mark.parametrize("how", ["close", "the forwarder's task", "the loop's end"])
def test_a_send_that_swallows_the_forwarders_cancellation_is_not_acked(how, uncancel):
    async def send(batch):
        started.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        while uncancel and asyncio.current_task().uncancel():
            pass

    async def main():
        forwarder = AsyncForwarder(buffer, send)
        await started.wait()
        if how == "close":
            await forwarder.close(0)
        elif how == "the forwarder's task":
            (task,) = (it for it in asyncio.all_tasks() if it.get_name().startswith("spillq"))
            task.cancel()
            await asyncio.wait([task])

    buffer, started = RetryBuffer.in_memory(), asyncio.Event()
    buffer.push(1)
    asyncio.run(main())
    assert [(entry.payload, entry.attempts) for entry in buffer.entries()] == [(1, 0)]
    buffer.close()


async def test_a_send_that_swallows_its_own_tasks_cancellation_is_repeated(clock):
    async def send(batch):
        calls.append(batch.payloads)
        if len(calls) == 1:
            asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()

    buffer, calls = AsyncRetryBuffer.in_memory(clock=clock), []
    await buffer.push(1)
    async with AsyncForwarder(buffer, send) as forwarder:
        await asyncio.to_thread(let_time_pass, forwarder, 1)
        assert (calls, len(buffer)) == ([[1], [1]], 0)


async def test_a_send_that_gets_over_a_timeout_of_its_own_is_acked(clock):
    async def send(batch):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0):
                await asyncio.Event().wait()

    buffer = AsyncRetryBuffer.in_memory(clock=clock)
    await buffer.push(1)
    async with AsyncForwarder(buffer, send) as forwarder:
        await asyncio.to_thread(let_time_pass, forwarder, 1)
        assert len(buffer) == 0


async def test_a_send_that_ended_just_before_the_cancellation_is_acked():
    async def send(batch):
        asyncio.get_running_loop().call_soon(task.cancel)

    buffer = AsyncRetryBuffer.in_memory()
    await buffer.push(1)
    AsyncForwarder(buffer, send)
    (task,) = (it for it in asyncio.all_tasks() if it.get_name().startswith("spillq"))
    await asyncio.wait([task])
    assert len(buffer) == 0


async def test_a_failing_task_group_in_send_is_an_outage(clock):
    async def send(batch):
        async with asyncio.TaskGroup() as group:
            group.create_task(awaited(sender)(batch))

    buffer, sender = AsyncRetryBuffer.in_memory(clock=clock), ScriptedSender(ConnectionError)
    await buffer.push(1)
    async with AsyncForwarder(buffer, send) as forwarder:
        await asyncio.to_thread(let_time_pass, forwarder, 1)
        assert (sender.delivered, forwarder.closed) == ([1], False)


async def test_close_from_inside_send_does_not_repeat_the_batch():
    async def send(batch):
        await forwarder.close("1h")

    forwarder = AsyncForwarder(AsyncRetryBuffer.in_memory(), send)
    assert await (await forwarder.submit(1))
