"""What happens to buffers and forwarders at a fork and at exit."""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Protocol, runtime_checkable

import spillq._platform.locks  # noqa: F401 - its fork hook has to run before ours starts any thread


@runtime_checkable
class Slow(Protocol):
    def begin_stopping(self) -> None:
        """Called on all before any `at_exit`, so that their time limits do not add up."""


class Member(Protocol):
    def after_fork(self) -> None:
        """Called in the child, on older members first."""

    def at_exit(self) -> None:
        """Called on newer members first, so that a forwarder stops before its buffer."""


CALLBACK_PATIENCE = 2.0  # seconds for which a callback may hold up the stop after a signal

_members: dict[Member, None] = {}
_members_pid = os.getpid()
first_in_child: list[Callable[[], object]] = []  # called before any member starts a thread
_watched_pid = _exiting_pid = _terminating_pid = 0


def register(member: Member) -> None:
    _members[member] = None


def is_exiting() -> bool:
    """Whether `at_exit` has been called, so that a member which is made now will get no call."""
    return _exiting_pid == os.getpid()


def is_terminating() -> bool:
    """Whether a signal is ending the process: no exit hook follows, and the main thread is held up."""
    return _terminating_pid == os.getpid()


def terminate() -> None:
    global _terminating_pid
    _terminating_pid = os.getpid()
    if _members_pid == os.getpid():  # or all that they hold is still the parent's
        _at_exit()


def unregister(member: Member) -> None:
    _members.pop(member, None)


def watch_for_exit() -> None:
    """A multiprocessing child skips `atexit`, but runs the finalizers that were added after it started."""
    global _watched_pid
    util = sys.modules.get("multiprocessing.util")
    if util and _watched_pid != os.getpid():
        _watched_pid = os.getpid()
        _add_finalizer(util)
        # A buffer made while the child imports its main module comes before the finalizers are cleared.
        util.register_after_fork(util, _add_finalizer)


def _add_finalizer(util: ModuleType) -> None:
    util.Finalize(None, _at_exit, exitpriority=-1000)


def _at_exit() -> None:
    global _exiting_pid
    _exiting_pid = os.getpid()
    with ExitStack() as calls:  # in reverse, and all of them even if one raises
        for member in list(_members):
            calls.callback(member.at_exit)
        for member in list(_members):
            if isinstance(member, Slow):
                calls.callback(member.begin_stopping)


def _after_fork() -> None:
    global _members_pid
    for hook in first_in_child:
        hook()
    for member in list(_members):
        member.after_fork()
    _members_pid = os.getpid()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_after_fork)
