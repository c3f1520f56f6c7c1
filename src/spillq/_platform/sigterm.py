"""SIGTERM as an ordinary stop: the work of an exit, and then the end that the signal would have brought."""

import _signal  # type: ignore[import-not-found]
import math
import os
import signal
import sys
import threading
import time
import weakref
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Protocol

from spillq._platform import lifecycle, locks
from spillq._platform.threads import real_lock, start_bare_thread

_SIGTERM = int(signal.SIGTERM)
_RETRY = 0.001  # seconds before a signal that came at a bad moment is sent again
_RETRY_UNHEARD = 0.1


class Buffer(Protocol):
    def is_interrupting(self) -> bool:
        """Whether this thread is in the middle of a change to the buffer."""

    def is_calling_back(self) -> bool:
        """Whether this thread is in the middle of reporting losses."""

    def sync_soon(self) -> None:
        """Have everything made durable, without waiting."""

    def halt(self) -> None:
        """Stop changing the store for good, and report the last losses."""


class _ThreadState(threading.local):
    has_tried = False  # and could not take the signal
    mask: set[int] | None = None  # from before a fork


_buffers: dict[Buffer, None] = {}
_wanted_by: set[Buffer] = set()
_watched: weakref.ref[object] | None = None
_needed_modules: tuple[str, ...] = ()
_signalled_at = math.inf
_heard = 0  # how often the handler has run
_here = _ThreadState()


def register(buffer: Buffer, *, wanted: bool) -> None:
    _buffers[buffer] = None
    if wanted:
        _wanted_by.add(buffer)
    _here.has_tried = False
    watch()


def let_finish(*prefixes: str) -> None:
    """Name modules whose locks a stop needs, so that it waits a moment for the main thread to leave them."""
    global _needed_modules
    _needed_modules += prefixes


def unregister(buffer: Buffer) -> None:
    _buffers.pop(buffer, None)
    _wanted_by.discard(buffer)
    if not _wanted_by and signal.getsignal(signal.SIGTERM) is _on_sigterm:
        with suppress(ValueError):  # not the main thread
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def watch() -> None:
    """Take the signal if it is at its default, or else arrange to when the program's handler gives it up.

    Every call of a buffer comes here, since servers and event loops put the default back. Uvicorn then
    raises the signal again at once. Its handler is freed between the two, and that is the only sign of them.
    """
    global _watched
    handler = _signal.getsignal(_SIGTERM)  # the wrapper in `signal` would cost a sixth of a turn
    if handler is _on_sigterm or not _wanted_by:
        return
    if handler == _signal.SIG_DFL and not _here.has_tried:
        _here.has_tried = True
        with suppress(ValueError):  # not the main thread
            if not _is_caught_from_c():
                signal.signal(signal.SIGTERM, _on_sigterm)
                _here.has_tried = False
    elif callable(handler) and not (_watched and _watched() is handler):
        with suppress(TypeError):  # not every callable can be watched
            _watched = weakref.ref(handler, lambda _: watch())


def _is_caught_from_c() -> bool:
    """Python does not know of the handlers that an extension or an embedding server sets later."""
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"SigCgt:"):
                return bool(int(line.split()[1], 16) >> (signal.SIGTERM - 1) & 1)
    return False


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    global _heard
    _heard += 1
    buffers = list(_buffers)
    if signal.getsignal(signal.SIGTERM) is not _on_sigterm:
        # A later handler has called the one that it replaced. When the program ends is for it to say.
        for buffer in buffers:
            buffer.sync_soon()
    elif lifecycle.is_terminating():
        pass
    elif _is_bad_moment(buffers, frame):
        try:
            start_bare_thread(partial(_send_again, _heard))
        except RuntimeError:
            _stop()
    elif (gevent := sys.modules.get("gevent.hub")) and isinstance(gevent.getcurrent(), gevent.Hub):
        gevent.spawn_raw(_stop)  # the event loop itself may not wait
    else:
        _stop()


def _is_bad_moment(buffers: list[Buffer], frame: FrameType | None) -> bool:
    global _signalled_at
    _signalled_at = min(_signalled_at, time.monotonic())
    patient = time.monotonic() - _signalled_at < lifecycle.CALLBACK_PATIENCE
    if locks.is_held_by_this_thread() or any(buffer.is_interrupting() for buffer in buffers):
        return True
    return patient and (any(buffer.is_calling_back() for buffer in buffers) or _is_in_needed_module(frame))


def _is_in_needed_module(frame: FrameType | None) -> bool:
    while frame and not str(frame.f_globals.get("__name__")).startswith(_needed_modules):
        frame = frame.f_back
    return frame is not None


def _send_again(heard: int) -> None:
    """Until the handler has run: a signal that comes just as a blocking call begins does not end the call."""
    pause = real_lock()
    pause.acquire()
    pause.acquire(timeout=_RETRY)
    while _heard == heard:
        os.kill(os.getpid(), signal.SIGTERM)
        pause.acquire(timeout=_RETRY_UNHEARD)
        if signal.getsignal(signal.SIGTERM) is not _on_sigterm:  # a later handler gets it only once
            return


def _stop() -> None:
    try:
        lifecycle.terminate()
        for buffer in list(_buffers):  # last, since the program's other threads are still at work
            buffer.halt()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        os._exit(128 + signal.SIGTERM)  # the kernel spares process 1 a signal that it does not handle


def _before_fork() -> None:
    """Python forgets a signal that reaches a child before it is ready, so the signal has to wait."""
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        _here.mask = set(signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]))


def _after_fork() -> None:
    mask, _here.mask, _here.has_tried = _here.mask, None, False
    if mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork)
lifecycle.first_in_child.append(_after_fork)  # a thread would inherit the mask, and so would its subprocesses
