"""What operations ask of the worker, and what the worker tells them of the store."""

import math
import time
from collections.abc import Generator, Iterator
from enum import IntEnum, auto
from typing import Any

from spillq._errors import StoreError

_SLOW_FAILURE = 0.05  # seconds; a store that takes longer to fail is not tried again at once
_LONGEST_REST = 5.0
_BURST = 0.25  # seconds for which a push that waited keeps the worker in a hurry


class NoRoom(StoreError):
    """The disk limit leaves no room, and nothing more may be evicted."""


class TooLarge(NoRoom):
    """Evicting everything would not make room either."""


class WriteReason(IntEnum):
    """Why entries are written, which decides what may be evicted for them."""

    COPY = auto()  # against a kill; they stay in memory
    RECOPY = auto()  # the same, after a copy was lost
    SPILL = auto()  # memory is full
    RESERVED = auto()  # the volume has no room but what was reserved for them
    FLUSH = auto()  # the program wants them out of memory, or is ending


class Task(IntEnum):  # which hashes faster than an Enum
    WRITE = auto()  # (reason): the next batch of unwritten entries
    RECOPY = auto()  # the entries in memory that have no copy
    COMMIT = auto()  # everything, durably
    SYNC_SETTLED = auto()  # only what has left or moved, durably
    FLUSH = auto()  # (reason): as COMMIT, after looking for lost files
    RESERVE = auto()  # (cost): room on disk, without dropping live entries
    MEASURE = auto()
    LOAD = auto()  # (log, segment, position, until): read entries into the cache
    READ = auto()  # (log, segment, seq, end): read entries for the caller
    CLAIM = auto()  # (dead)
    KEYS = auto()  # index the keys of claimed segments
    ORIGINS = auto()  # index the ids of merged segments
    PURGE = auto()  # (cutoff): drop the stored entries that were pushed by then
    TALLY = auto()  # store the losses that the receiver has yet to hear of, and take on other runs'
    CLOSE = auto()


class Job:
    __slots__ = ("done", "error", "result")

    def __init__(self, *, done: bool = False, error: StoreError | None = None) -> None:
        self.done = done
        self.error = error
        self.result: Any = None


Wait = float | Job
type Steps[T] = Generator[Wait, None, T]
"""An operation. It runs under the lock and never blocks: it yields the monotonic time until which it would
wait for a change, or the job that it waits for. Threads and asyncio drive the same steps."""


class Jobs:
    """Times here are real ones, whatever the buffer's clock: they are about the store's own speed."""

    def __init__(self, store_timeout: float) -> None:
        self.asked: dict[tuple[Any, ...], Job] = {}  # not yet begun, so equal requests share one
        self.wants_worker = False  # the worker has something to look at
        self.completed = 0
        self._outrun_at = -math.inf  # when a push last had to wait for a write
        self.error: StoreError | None = None  # the latest failure, until something works again
        self.busy_since = math.inf
        self._store_timeout = store_timeout
        self._rest_until = self._rest_reads_until = 0.0

    def wake_worker(self) -> None:
        self.wants_worker = True

    def ask(self, task: Task, *arguments: object) -> Job:
        self.wants_worker = True
        return self.asked.setdefault((task, *arguments), Job())

    def wait_for(self, task: Task, *arguments: object, insist: bool = False) -> Steps[Job]:
        """Have the worker do a task, and wait unless the store hangs or has just failed slowly."""
        job = self.ask(task, *arguments)
        while not job.done:
            if self.is_hanging():
                self.error = StoreError(f"the store has not answered for {self._store_timeout:g} s")
            elif insist or not self._is_resting(task):
                yield job
                continue
            job = Job(done=True, error=self.error)
        return job

    def begin_round(self) -> Iterator[tuple[tuple[Any, ...], Job]]:
        """The worker is awake. Each step begins one of the requests that wait: a task and its arguments."""
        self.wants_worker = False
        return ((request, self.asked.pop(request)) for request in list(self.asked))

    def complete(self, job: Job, result: object, error: StoreError | None) -> None:
        job.done, job.result, job.error = True, result, error
        self.completed += 1

    def note_busy(self, busy: bool) -> None:
        self.busy_since = time.monotonic() if busy else math.inf

    def note_outrun(self) -> None:
        self._outrun_at = time.monotonic()

    def note_recovery(self) -> None:
        self.error = None

    def is_hanging(self) -> bool:
        return time.monotonic() - self.busy_since > self._store_timeout

    def is_outrun(self) -> bool:
        return time.monotonic() - self._outrun_at < _BURST

    def _is_resting(self, task: Task) -> bool:
        until = self._rest_reads_until if task in (Task.LOAD, Task.READ) else self._rest_until
        return self.error is not None and time.monotonic() < until

    def note_failure(self, error: StoreError, *, reading: bool) -> None:
        """A disk that is slow to refuse writes must still drain, so reads rest only after their own kind."""
        self.error, took = error, time.monotonic() - self.busy_since
        if took > _SLOW_FAILURE and not isinstance(error, NoRoom):
            self._rest_until = time.monotonic() + min(10 * took, _LONGEST_REST)
            if reading:
                self._rest_reads_until = self._rest_until


class NoJobs(Jobs):
    """With no store there is no worker, and nothing for one to do."""

    def ask(self, task: Task, *arguments: object) -> Job:
        return Job(done=True)
