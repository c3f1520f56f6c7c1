"""SIGTERM, as Docker, Kubernetes and systemd stop a program."""

import shutil
import signal
import subprocess
import time
from contextlib import contextmanager

import psutil
import pytest

from spillq import RetryBuffer
from tests.durability.harness import PATIENCE, await_rest, recover, run_quietly, write_program


@contextmanager
def running(folder, source, prefix=()):
    """Yield a program once it has printed a line."""
    command = [*prefix, *write_program(folder, source)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0) as process:
        try:
            assert process.stdout.readline(), process.stderr.read()
            await_rest(process.pid)
            yield process
        finally:
            process.kill()


def terminated(folder, source, delay=0.0):
    """Return the exit code and the rest of the output."""
    with running(folder, source) as process:
        time.sleep(delay)
        process.terminate()
        output, errors = process.communicate(timeout=PATIENCE)
    assert not errors
    return process.returncode, output.decode()


PUSHED = """
        import threading, time
        IMPORTS
        buffer = RetryBuffer(directory, sync_interval=None)
        fill(buffer, range(22))
        buffer.lease(2).ack()
        held = buffer.lease(5)
"""

DOING = {
    "sleeping": "print(flush=True); time.sleep(600)",
    "waiting for an entry": "buffer.lease(); print(flush=True); buffer.lease(wait=None)",
    "spinning inside the buffer": "print(flush=True); all(buffer.lease().release() for _ in iter(int, 1))",
    "running an event loop": "import asyncio; print(flush=True); asyncio.run(asyncio.sleep(600))",
}


@pytest.mark.parametrize("doing", DOING)
def test_it_stores_everything_and_ends_the_process_as_it_would_have(tmp_path, doing):
    assert terminated(tmp_path, f"{PUSHED}        {DOING[doing]}", 0.05) == (-signal.SIGTERM, "")
    assert recover(tmp_path / "buffer")[0] == list(range(2, 22))


@pytest.mark.parametrize("threads", [0, 3])
def test_every_push_that_returned_is_kept(tmp_path, threads):
    source = f"""
        import itertools, threading
        IMPORTS
        buffer = RetryBuffer(directory, max_memory_bytes="256KiB")
        numbers = itertools.count()
        returned = os.open(directory + ".returned", os.O_CREAT | os.O_WRONLY | os.O_APPEND)
        def produce():
            for number in numbers:
                buffer.push(payload(number))
                os.write(returned, b"%d " % number)
                if number == 0:
                    os.write(1, b"\\n")
        for _ in range({threads}):
            threading.Thread(target=produce).start()
        produce()
    """
    assert terminated(tmp_path, source, 0.1) == (-signal.SIGTERM, "")
    returned = set(map(int, (tmp_path / "buffer.returned").read_text().split()))
    assert returned and returned <= set(recover(tmp_path / "buffer")[0])


@pytest.mark.parametrize(
    "opening",
    [
        "buffer = open_(); asyncio.run(listen())",
        "buffer = concurrent.futures.ThreadPoolExecutor().submit(open_).result()",
    ],
)
def test_the_main_thread_takes_a_signal_that_it_finds_at_its_default(tmp_path, opening):
    source = f"""
        import asyncio, concurrent.futures, time
        IMPORTS
        open_ = lambda: RetryBuffer(directory, sync_interval=None)
        async def listen():
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, print)
        {opening}
        fill(buffer, range(5))
        print(flush=True)
        time.sleep(600)
    """
    assert terminated(tmp_path, source) == (-signal.SIGTERM, "")
    assert recover(tmp_path / "buffer")[0] == list(range(5))


@pytest.mark.parametrize("ending", ["signal.raise_signal(signal.SIGTERM)", "pass"])
def test_forwarders_deliver_side_by_side(tmp_path, ending):
    source = f"""
        import threading
        IMPORTS
        from spillq import Forwarder
        together, kept = threading.Barrier(3), []
        for name in "abc":
            kept.append(Forwarder(RetryBuffer(directory, name=name), lambda _: together.wait(2), linger=600))
            fill(kept[-1].buffer, [1])
        print(flush=True)
        {ending}
    """
    with running(tmp_path, source) as process:
        process.wait(PATIENCE)
    assert [recover(tmp_path / "buffer", name=name)[0] for name in "abc"] == [[]] * 3


def test_an_asyncio_buffer_is_covered(tmp_path):
    source = """
        import asyncio
        IMPORTS
        from spillq.aio import AsyncRetryBuffer
        async def main():
            async with AsyncRetryBuffer(directory, sync_interval=None) as buffer:
                await buffer.push(payload(7))
                print(flush=True)
                await asyncio.sleep(600)
        asyncio.run(main())
    """
    assert terminated(tmp_path, source) == (-signal.SIGTERM, "")
    assert recover(tmp_path / "buffer")[0] == [7]


def test_a_forwarder_delivers_first_and_nothing_is_repeated(tmp_path):
    source = """
        import time
        IMPORTS
        from spillq import Forwarder
        buffer = RetryBuffer(directory)
        forwarder = Forwarder(buffer, lambda batch: print(len(batch), flush=True), linger=600)
        fill(buffer, range(20))
        buffer.sync()
        print(flush=True)
        time.sleep(600)
    """
    assert terminated(tmp_path, source) == (-signal.SIGTERM, "20\n")
    assert recover(tmp_path / "buffer")[0] == []


def test_a_sender_or_callback_that_wants_a_lock_of_the_interrupted_code_cannot_keep_it_alive(tmp_path):
    source = """
        import logging, threading, time
        IMPORTS
        from spillq import Forwarder
        logging.disable()
        lock = threading.Lock()
        lock.acquire()
        cramped = RetryBuffer(directory, name="cramped", max_disk_bytes="1MiB", sync_interval=None,
                              on_drop=lambda drop: lock.acquire())
        cramped.push_many([os.urandom(1000) for _ in range(3000)])
        buffer = RetryBuffer(directory, sync_interval=None)
        forwarder = Forwarder(buffer, lambda batch: lock.acquire(), close_timeout=0.1)
        fill(buffer, range(5))
        print(flush=True)
        time.sleep(600)
    """
    assert terminated(tmp_path, source) == (-signal.SIGTERM, "")
    assert recover(tmp_path / "buffer")[0] == list(range(5))


def test_what_other_threads_evict_during_the_stop_is_reported(tmp_path):
    source = """
        import itertools, logging, threading, time
        IMPORTS
        logging.disable()
        from spillq import Forwarder
        stuck = Forwarder(RetryBuffer.in_memory(), lambda _: time.sleep(600), close_timeout=0.3)
        stuck.buffer.push(b"it stops after the other buffer")
        told = os.open(directory + ".told", os.O_CREAT | os.O_WRONLY | os.O_APPEND)
        def on_drop(drop):
            time.sleep(0.005)
            os.write(told, b"-%d " % drop.entries)
        buffer = RetryBuffer(directory, max_disk_bytes="1MiB", on_drop=on_drop)
        def produce():
            while True:
                buffer.push(os.urandom(50_000))
                os.write(told, b"1 ")
                time.sleep(0.001)
        threading.Thread(target=produce).start()
        print(flush=True)
        time.sleep(600)
    """
    assert terminated(tmp_path, source) == (-signal.SIGTERM, "")
    with RetryBuffer(tmp_path / "buffer") as buffer:
        assert len(buffer) >= sum(map(int, (tmp_path / "buffer.told").read_text().split())) > 0


def test_what_a_late_exit_hook_evicts_is_reported(tmp_path):
    source = """
        import atexit, logging
        atexit.register(lambda: [buffer.push(os.urandom(50_000)) for _ in range(60)])
        IMPORTS
        logging.disable()
        buffer = RetryBuffer(directory, max_disk_bytes="1MiB", on_drop=lambda drop: print(drop.entries))
    """
    dropped = subprocess.check_output(write_program(tmp_path, source), timeout=PATIENCE).split()
    with RetryBuffer(tmp_path / "buffer") as buffer:
        assert len(buffer) + sum(map(int, dropped)) == 60


def test_the_end_of_the_program_cannot_cut_short_the_report_of_what_a_late_exit_hook_evicts(tmp_path):
    source = """
        import atexit, logging, threading, time
        atexit.register(lambda: [buffer.push(os.urandom(50_000)) for _ in range(30)])
        IMPORTS
        from spillq._platform.waking import ThreadWaker
        logging.disable()
        def wake_late(waker, seconds, wait=ThreadWaker.wait):
            wait(waker, seconds)
            time.sleep(0.01 * (threading.current_thread() is threading.main_thread()))
            return waker
        def on_drop(drop):
            time.sleep(600 * (threading.current_thread() is not threading.main_thread()))
            print(drop.entries)
        ThreadWaker.wait = wake_late  # so that the worker sees each loss first
        buffer = RetryBuffer(directory, max_disk_bytes="1MiB", on_drop=on_drop)
    """
    dropped = subprocess.check_output(write_program(tmp_path, source), timeout=PATIENCE).split()
    with RetryBuffer(tmp_path / "buffer") as buffer:
        assert len(buffer) + sum(map(int, dropped)) == 30 > len(buffer)


def test_a_signal_that_had_to_wait_is_sent_until_it_wakes_the_main_thread(tmp_path):
    source = """
        import threading, time
        IMPORTS
        from spillq.testing import FakeClock
        def kill_without_waking(pid, number, kill=os.kill):
            os.kill = kill
            time.sleep(0.2)
            signal.pthread_kill(threading.get_ident(), number)
        class SignallingClock(FakeClock):
            armed = False
            def monotonic(self):
                if self.armed and threading.current_thread() is threading.main_thread():
                    self.armed, os.kill = False, kill_without_waking
                    signal.raise_signal(signal.SIGTERM)
                return super().monotonic()
        buffer = RetryBuffer(directory, sync_interval=None, clock=(clock := SignallingClock()))
        fill(buffer, range(5))
        clock.armed = True
        buffer.stats()
        print(flush=True)
        time.sleep(600)
    """
    with running(tmp_path, source) as process:
        assert process.wait(PATIENCE) == -signal.SIGTERM
    assert recover(tmp_path / "buffer")[0] == list(range(5))


@pytest.mark.parametrize("waiting", ["time.sleep(600)", "while True: pass"])
def test_it_works_among_greenlets(tmp_path, waiting):
    source = f"""
        from gevent import monkey
        monkey.patch_all()
        {PUSHED}
        from spillq import Forwarder
        forwarder = Forwarder(buffer, lambda batch: time.sleep(0.01) or 1 / 0)
        import logging; logging.disable()
        print(flush=True)
        {waiting}
    """
    assert terminated(tmp_path, source, 0.05) == (-signal.SIGTERM, "")
    assert recover(tmp_path / "buffer")[0] == list(range(2, 22))


def test_a_report_of_losses_that_it_interrupts_is_finished_first(tmp_path):
    source = """
        import logging, time
        IMPORTS
        logging.disable()
        def on_drop(drop):
            signal.raise_signal(signal.SIGTERM)
            print(drop.entries, flush=True)
        buffer = RetryBuffer(directory, max_entries=3, on_drop=on_drop)
        fill(buffer, range(4))
        time.sleep(600)
    """
    with running(tmp_path, source) as process:
        assert process.wait(PATIENCE) == -signal.SIGTERM
    assert recover(tmp_path / "buffer")[0] == [1, 2, 3]


def test_a_hung_disk_cannot_keep_it_alive(tmp_path):
    source = """
        import logging, threading, time
        IMPORTS
        logging.disable()
        buffer = RetryBuffer(directory, store_timeout=0.2)
        os.fsync = lambda descriptor: threading.Event().wait()
        fill(buffer, range(5))
        print(flush=True)
        time.sleep(600)
    """
    assert terminated(tmp_path, source) == (-signal.SIGTERM, "")


@pytest.mark.parametrize(
    "setting_up",
    [
        "signal.signal(signal.SIGTERM, lambda *_: None)",
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)",
        "import faulthandler; faulthandler.register(signal.SIGTERM, open(os.devnull, 'w'), False)",
    ],
)
def test_a_handler_of_the_program_is_never_replaced(tmp_path, setting_up):
    source = f"""
        IMPORTS
        {setting_up}
        before = signal.getsignal(signal.SIGTERM)
        with RetryBuffer(directory) as buffer:
            fill(buffer, range(3))
            assert signal.getsignal(signal.SIGTERM) is before
            signal.raise_signal(signal.SIGTERM)
    """
    run_quietly(tmp_path, source)


@pytest.mark.parametrize("chains", [False, True])
def test_a_later_handler_wins(tmp_path, chains):
    source = f"""
        IMPORTS
        buffer, calls = RetryBuffer(directory), []
        def handler(number, frame):
            if {chains} and callable(earlier):
                earlier(number, frame)
            calls.append(number)
        earlier = signal.signal(signal.SIGTERM, handler)
        signal.raise_signal(signal.SIGTERM)
        buffer.close()
        assert calls == [signal.SIGTERM] and signal.getsignal(signal.SIGTERM) is handler
    """
    run_quietly(tmp_path, source)


def test_the_signal_is_left_alone_on_request_and_once_no_buffer_is_open(tmp_path):
    source = """
        import threading
        IMPORTS
        others = [number for number in signal.valid_signals() if number != signal.SIGTERM]
        before = list(map(signal.getsignal, others))
        os.environ["SPILLQ_HANDLE_SIGTERM"] = "off"
        with RetryBuffer(directory) as buffer:
            buffer.push(b"x")
            assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
            with RetryBuffer(directory, handle_sigterm=True):
                assert callable(signal.getsignal(signal.SIGTERM))
                assert before == list(map(signal.getsignal, others))
            assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
            thread = threading.Thread(target=lambda: RetryBuffer(directory, handle_sigterm=True).close())
            thread.start()
            thread.join()
    """
    run_quietly(tmp_path, source)


def test_it_ends_process_one(tmp_path):
    prefix = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a process namespace")
    source = f"{PUSHED}        assert os.getpid() == 1; print(flush=True); time.sleep(600)"
    with running(tmp_path, source, prefix) as process:
        (first,) = psutil.Process(process.pid).children()
        await_rest(first.pid)
        first.terminate()
        assert process.wait(PATIENCE / 4) == 143
    assert recover(tmp_path / "buffer")[0] == list(range(2, 22))


@pytest.mark.parametrize("resets", [False, True])
def test_a_forked_child_stores_its_own_entries(tmp_path, resets):
    source = f"""
        import multiprocessing, time
        IMPORTS
        from tests.durability.harness import await_rest
        buffer, ready = RetryBuffer(directory, sync_interval=None), multiprocessing.Event()
        fill(buffer, range(5))
        def work():
            if {resets}:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            fill(buffer, range(5, 10))
            ready.set()
            time.sleep(600)
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        ready.wait()
        await_rest(child.pid)
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
    """
    run_quietly(tmp_path, source)
    assert recover(tmp_path / "buffer")[0] == list(range(10))


def test_a_child_that_is_told_to_stop_as_it_starts_does_stop(tmp_path):
    source = """
        import time
        IMPORTS
        buffer = RetryBuffer(directory)
        fill(buffer, range(5))
        for _ in range(50):
            if not (child := os.fork()):
                time.sleep(5)
                os._exit(0)
            os.kill(child, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    """
    run_quietly(tmp_path, source)
    assert recover(tmp_path / "buffer")[0] == list(range(5))


def test_the_threads_of_a_forked_child_do_not_block_the_signal(tmp_path):
    source = """
        IMPORTS
        from spillq import Forwarder
        buffer, masks = RetryBuffer(directory), []
        forwarder = Forwarder(buffer, lambda _: masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, [])))
        if not (child := os.fork()):
            buffer.push(b"x")
            os._exit(not (forwarder.drain(20) and masks == [set()]))
        assert os.waitpid(child, 0)[1] == 0
    """
    run_quietly(tmp_path, source)


@pytest.mark.parametrize("delay", [0.0, 0.03, 0.1])
def test_a_handler_that_exits_loses_nothing_either(tmp_path, delay):
    source = """
        import itertools
        IMPORTS
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        buffer = RetryBuffer(directory, sync_interval=None, max_memory_bytes="256KiB")
        pushed = acked = 0
        try:
            print(flush=True)
            for number in itertools.count():
                buffer.push(payload(number))
                pushed = number + 1
                if number % 5 == 4:
                    buffer.lease(2).ack()
                    acked += 2
        finally:
            print(pushed, acked)
    """
    code, output = terminated(tmp_path, source, 0.01 + delay)
    assert code == 143
    pushed, acked = map(int, output.split())
    found = recover(tmp_path / "buffer")[0]
    assert set(range(acked + 2, pushed)) <= set(found) <= set(range(acked, pushed + 1))


def test_an_eviction_by_a_neighbour_during_a_long_stop_is_counted_once(tmp_path):
    source = """
        import pathlib, time
        IMPORTS
        from spillq._platform import lifecycle
        from spillq.testing import FakeClock

        class StopsLast:
            def at_exit(self):
                (segment,) = pathlib.Path(directory).rglob("*.mdb")
                segment.with_suffix(".evicted").touch()
                segment.unlink()
                for _ in range(5):
                    clock.advance(10)
                    time.sleep(0.02)  # no sign can show that the worker has done nothing

        lifecycle.register(StopsLast())
        clock = FakeClock()
        import logging; logging.disable()
        buffer = RetryBuffer(directory, clock=clock, on_drop=lambda drop: print(drop.entries, flush=True))
        fill(buffer, range(22))
        print(flush=True)
        time.sleep(600)
    """
    assert terminated(tmp_path, source) == (-signal.SIGTERM, "22\n")
    with RetryBuffer(tmp_path / "buffer") as buffer:
        assert (len(buffer), buffer.stats().dropped_entries) == (0, 0)
