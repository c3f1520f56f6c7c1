"""The lock, and the running of operations, the worker and callbacks around it."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from types import coroutine
from typing import Any

from msgspec import Struct

from spillq._buffer.operations import closing
from spillq._buffer.runtime.callbacks import Callbacks, logger
from spillq._buffer.runtime.fast_path import FastPath
from spillq._buffer.state import Job, State, Steps, Task, Wait, WriteReason
from spillq._buffer.state.repair import repair
from spillq._buffer.worker.loop import Worker
from spillq._clock import Clock
from spillq._errors import SpillqError
from spillq._format.report import Report
from spillq._platform import lifecycle, sigterm
from spillq._platform.threads import Overdue, RLock, Thread, real_lock, within
from spillq._platform.waking import ThreadWaker, Waker, complete
from spillq._records import NO_LOSSES, Drop, Losses, new_run_id
from spillq._settings import BufferSettings
from spillq._storage.cipher import Cipher
from spillq._storage.protocol import Store

Opener = Callable[[State], None] | None  # opens the fast path, once an operation has ended

_WORKER_CHECK = 0.1  # real seconds between a waiting operation's looks at whether the store hangs
_GROUP_WAIT = 0.001  # real seconds for which the next commit waits for the callers of the last


class Done[T](Struct):
    value: T


class Engine:
    def __init__(
        self,
        settings: BufferSettings,
        store: Store | None,
        cipher: Cipher | None,
        clock: Clock,
        on_drop: Callable[[Drop], object] | None,
        last_report: Report | None,
    ) -> None:
        self.settings = settings
        self.store = store
        self.clock = clock
        self.fast_path = FastPath()
        self._cipher = cipher
        self._on_drop = on_drop
        self._begin_run()
        if last_report:
            self.state.budget.inherit(last_report.stats.disk_limit_bytes, last_report.disk_ceiling)
        if self._worker:
            self._recover(self._worker)
            self._callbacks.run()  # before the worker can, so that it is said by the time the buffer is open
            self._start_worker()
        lifecycle.register(self)
        sigterm.register(self, wanted=settings.handle_sigterm)

    def _recover(self, worker: Worker) -> None:
        """On a disk that hangs, the buffer opens all the same, and gets its backlog when the disk answers."""

        def recover() -> None:
            with self._stepping:
                worker.recover()

        if self.state.ownership.is_remote:  # it may be down, so it waits for demand
            return
        try:
            with suppress(Overdue):
                within(self.settings.store_timeout, recover)
        except Exception:
            worker.close()
            raise
        except BaseException:  # an interrupt, and the work may still be going on
            self._start_worker()
            self.close_soon()
            raise

    def _unregister(self) -> None:
        lifecycle.unregister(self)
        sigterm.unregister(self)

    def _begin_run(self) -> None:
        session = self.store.connect(self.settings.name) if self.store else None
        run_id, wants_losses = new_run_id(), self._on_drop is not None
        self.state = State(self.settings, self.clock, run_id, session, wants_losses=wants_losses)
        if lifecycle.is_exiting():
            self.state.begin_exit()
        self.fast_path.reset(self.state)
        self.postponed: deque[Callable[[State], object]] = deque()
        self._torn = False  # a turn was cut short
        self._is_abandoned = False  # the worker is to close the buffer
        self._waiters: dict[object, dict[Waker, None]] = {}  # by the conditions that they last saw
        self._job_waiters: dict[Waker, Job] = {}
        self._resuming: set[Waker] = set()  # woken by a shared commit, and yet to take their turns
        self._seen_completed = 0
        self._stepping = RLock()
        self._wake_worker = ThreadWaker(real_lock())
        self._callbacks = Callbacks(self.state, self.fast_path, self._on_drop, self._wake_worker)
        self._closers = 0
        self._thread: Thread | None = None
        self._standby_thread: Thread | None = None
        self._worker = session and Worker(self.state, self, session, self._cipher)

    def after_fork(self) -> None:
        """In the child: start empty. The thread and the run are begun by the first use."""
        closed, budget = self.state.closing, self.state.budget
        self._begin_run()
        if budget.ceiling:
            self.state.budget.inherit(budget.limit, budget.ceiling)
        if closed:
            self.state.finish_closing()

    def at_exit(self) -> None:
        state, live = self.state, self.state.live
        if self._thread or live.memory.tail.payloads or live.next_seq or self.postponed or state.late_pushes:
            self.run(closing.prepare_for_exit(state))
            self._callbacks.finish()
        else:  # a forked child that has not used the buffer, though a later exit hook may
            self.fast_path.locked(state.begin_exit)

    def halt(self) -> None:
        if self.state.exiting and not self.state.jobs.is_hanging():
            self._stepping.acquire(timeout=lifecycle.CALLBACK_PATIENCE)
            self._callbacks.finish()

    def is_interrupting(self) -> bool:
        return bool(self._stepping._is_owned() or self.fast_path.lock._is_owned())

    def is_calling_back(self) -> bool:
        return self._callbacks.are_running_here()

    def sync_soon(self) -> None:
        self.postpone(lambda state: state.jobs.ask(Task.FLUSH, WriteReason.COPY))

    def postpone(self, change: Callable[[State], object]) -> None:
        """Make a change at the start of the next turn. This takes no lock."""
        self.postponed.append(change)
        self.fast_path.room = -1
        self._wake_worker()

    def call[*Ts, T](self, action: Callable[[State, *Ts], T], *arguments: *Ts) -> T:
        """Run an operation that never waits: `action(state, *arguments)`."""
        done = self._advance(self._at_once(action, arguments), self._wake_worker, None)
        return done.value  # type: ignore[union-attr]

    def _at_once[T](self, action: Callable[..., T], arguments: tuple[Any, ...]) -> Steps[T]:
        return action(self.state, *arguments)
        yield  # makes this a generator, so that the action runs in its turn

    def run[T](self, steps: Steps[T], opener: Opener = None) -> T:
        return complete(self.drive(steps, ThreadWaker(), opener))

    @coroutine
    def drive[T](self, steps: Steps[T], waker: Waker, opener: Opener = None) -> Generator[Any, None, T]:
        """Give an operation turns until it ends. If it is cut short, it puts back whatever it had taken."""
        try:
            while not isinstance(wait := self._advance(steps, waker, opener), Done):
                seconds = self._await_worker() if isinstance(wait, Job) else self.clock.timeout(wait, waker)
                yield from waker.wait(seconds).__await__()
        except BaseException:
            if not self.fast_path.lock._is_owned():
                self._advance(self._at_once(lambda _: steps.close(), ()), waker, None)
            raise
        return wait.value

    def _advance[T](self, steps: Steps[T], waker: Waker, opener: Opener) -> Done[T] | Wait:
        fast_path, outbox = self.fast_path, self.state.outbox
        if fast_path.lock._is_owned():
            raise SpillqError("the buffer was called from a signal handler or finalizer that interrupted it")
        try:
            return fast_path.locked(self._take_turn, steps, waker, opener)
        finally:
            if outbox.losses or outbox.warnings:
                self._callbacks.run()

    def _await_worker(self) -> float:
        if self._worker and (self._worker.stopped or not self._thread or self._thread.is_current()):
            self._step(self._worker)  # there is nobody else to do it
        return _WORKER_CHECK

    def _take_turn[T](self, steps: Steps[T], waker: Waker, opener: Opener) -> Done[T] | Wait:
        self._job_waiters.pop(waker, None)
        self._resuming.discard(waker)
        for wakers in self._waiters.values():
            wakers.pop(waker, None)
        self._begin_turn()
        try:
            wait = next(steps)
        except StopIteration as stop:
            # Those who wait for entries or room have to hear of each push and pop.
            if opener and not (self.postponed or any(self._waiters.values())):
                opener(self.state)
            return Done(stop.value)
        except BaseException as error:
            self._torn = not isinstance(error, SpillqError)
            raise
        finally:
            self._end_turn(by_user=True)
        if isinstance(wait, Job):
            self._job_waiters[waker] = wait
        else:
            self._waiters.setdefault(self.state.wake_conditions(), {})[waker] = None
        return wait

    def _begin_turn(self) -> None:
        state = self.state
        torn, self._torn = self._torn, True
        if torn:
            repair(state)
        if self.fast_path.is_open:
            self.fast_path.close(state)
        state.tick(self.clock.monotonic())
        while self.postponed:
            self.postponed.popleft()(state)
        self._torn = False

    def _end_turn(self, *, by_user: bool) -> None:
        state, worker = self.state, self._worker
        if state.ledger.unwarned:
            state.outbox.warn_of_drops(state.ledger, state.now)
        if by_user:
            sigterm.watch()
        if worker and by_user and not state.closed:
            if worker.recheck_at == math.inf:
                worker.recheck_soon()
                state.jobs.wake_worker()
                self._wake_standby()
            if state.jobs.wants_worker or (not state.jobs.error and state.should_write_ahead()):
                if not self._thread:
                    self._start_worker()
                if not self._resuming:
                    self._wake_worker()
        for seen in list(self._waiters) if self._waiters else ():
            if not self._waiters[seen] or seen != state.wake_conditions():
                for waker in self._waiters[seen]:
                    waker()
                del self._waiters[seen]
        if self._seen_completed != state.jobs.completed:
            woken = [waker for waker, job in self._job_waiters.items() if job.done or state.jobs.error]
            if len(woken) > 1 and state.write_through and state.jobs.error is None:
                self._resuming.update(woken)
            for waker in woken:
                waker()
                del self._job_waiters[waker]
            self._seen_completed = state.jobs.completed

    def __enter__(self) -> None:
        """Begin one of the worker's turns."""
        self.fast_path.lock.acquire()
        try:
            self._begin_turn()
        except BaseException:
            self.fast_path.lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._end_turn(by_user=False)
        finally:
            self.fast_path.lock.release()

    def _start_worker(self) -> None:
        lifecycle.watch_for_exit()
        self._thread = Thread.start(f"spillq-{self.settings.name}", self._work)
        worker, state = self._worker, self.state
        if self._thread and worker and (standby := worker.standby):
            watch = lambda: worker.recheck_at == math.inf, lambda: worker.stopped or self.state is not state
            serve = partial(standby.serve, *watch, self._wake_worker)
            self._standby_thread = Thread.start(f"spillq-standby-{self.settings.name}", serve)

    def _wake_standby(self) -> None:
        if self._worker and self._worker.standby:
            self._worker.standby.wake()

    def _work(self) -> None:
        worker, state = self._worker, self.state
        assert worker
        while not worker.stopped and self.state is state:
            until = self._step(worker)
            if self._resuming:  # or the first to push again would get a commit of its own
                self._await_group()
            # After our exit hook nothing would wait for that thread, so a later hook's own call runs them.
            if not state.exiting or lifecycle.is_terminating():
                self._callbacks.run_in_background()
            if self._is_abandoned:
                self._is_abandoned = False
                self.run(closing.close(state))
            elif not state.jobs.wants_worker and not worker.stopped:
                self._wake_worker.wait(self.clock.timeout(until, self._wake_worker))
        self._wake_standby()
        # A green thread lives on in a forked child, where the buffer is not its own.
        if self.state is state and not self._closers:
            self._unregister()

    def _await_group(self) -> None:
        deadline = time.monotonic() + _GROUP_WAIT
        while self._resuming and (left := deadline - time.monotonic()) > 0:
            self._wake_worker.wait(left)
        self._resuming.clear()
        if not self.state.jobs.wants_worker:
            self._wake_worker()  # in place of any call that this wait has used up

    def _step(self, worker: Worker) -> float:
        # Whoever has it may be stuck on the disk.
        if self._stepping._is_owned() or not self._stepping.acquire(timeout=_WORKER_CHECK):
            return self.clock.monotonic()
        try:
            return worker.step()
        except Exception:
            logger.exception("the worker met an unexpected error")
            return self.clock.monotonic() + 1.0
        finally:
            self._stepping.release()

    def close_soon(self) -> None:
        """Have the worker close the buffer. This takes no lock, so finalizers and signal handlers may."""
        self._is_abandoned = True
        self._wake_worker()
        if not self._thread:
            self.postpone(lambda state: self._worker or next(closing.close(state), None))
            self._unregister()

    def close(self) -> Losses:
        """Close, and let the threads end and the last callbacks run. Until then, a stop waits for those."""
        if self.is_interrupting():
            self.close_soon()
            return NO_LOSSES
        self._closers += 1
        try:
            losses = self.run(closing.close(self.state))
            for thread in (self._thread, self._standby_thread):
                if thread and self._has_stopped():
                    self._wake_standby()
                    thread.join(self.settings.store_timeout)
            self._callbacks.finish()
        finally:
            self._closers -= 1
            if self.state.closed and (self._has_stopped() or not self._thread):
                self._unregister()
        return losses

    def _has_stopped(self) -> bool:
        return not self._worker or self._worker.stopped
