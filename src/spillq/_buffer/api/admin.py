"""What the metrics and the commands need beyond the public methods."""

from typing import Any, NamedTuple

from spillq._buffer.api.buffer import RetryBuffer
from spillq._buffer.state import Task
from spillq._buffer.state.stats import stats_of
from spillq._records import Stats
from spillq._storage.protocol import Store


class Overview(NamedTuple):
    stats: Stats
    undecided: int  # of the pushed entries, those that are taken back if their write fails
    run: str
    held_runs: set[str]
    store: Store | None


def overview_of(buffer: RetryBuffer[Any]) -> Overview:
    engine = buffer._engine
    return engine.call(
        lambda it: Overview(stats_of(it), it.ledger.undecided, it.run.id, set(it.segments.runs), engine.store)
    )


def push_many_or_keep_in_memory(buffer: RetryBuffer[bytes], payloads: list[bytes], wait: float) -> None:
    """For entries that the caller has elsewhere too: they need no room on disk."""
    buffer._engine.run(buffer._push_many(payloads, None, 1, wait, or_in_memory=True))


def purge_pushed_by(buffer: RetryBuffer[Any], wall_time: float) -> list[str]:
    """Purge an unused buffer's old entries. Return the run of each damaged segment that it left alone."""
    job = buffer._engine.run(buffer._engine.state.jobs.wait_for(Task.PURGE, wall_time, insist=True))
    if job.error:
        raise job.error
    buffer.sync()
    return list(job.result)
