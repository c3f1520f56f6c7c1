"""Programs that end without closing their buffer."""

import subprocess
import threading

import pytest

from tests.durability.harness import PATIENCE, fill, recover, run_quietly, write_program
from tests.support import eventually

ENDINGS = {
    "falling off the end": """
        IMPORTS
        buffer = RetryBuffer(directory, sync_interval=None)
        fill(buffer, range(22))
        buffer.pop("oldest_first"), buffer.lease(1).ack()
        held = buffer.lease(5)
    """,
    "collected just before": """
        IMPORTS
        fill(RetryBuffer(directory, sync_interval=None), range(2, 22))
    """,
    "a push from a later exit hook": """
        import atexit
        atexit.register(lambda: fill(buffer, range(10, 22)))
        IMPORTS
        buffer = RetryBuffer(directory, sync_interval=None)
        fill(buffer, range(2, 10))
    """,
    "a buffer opened by a later exit hook": """
        import atexit
        kept = []
        atexit.register(lambda: (kept.append(RetryBuffer(directory)), fill(kept[0], range(2, 22))))
        IMPORTS
    """,
    "a forked child whose first push is from a later exit hook": """
        import atexit
        atexit.register(lambda: child or fill(buffer, range(2, 22)))
        IMPORTS
        buffer = RetryBuffer(directory)
        if child := os.fork():
            os.waitpid(child, 0)
    """,
    "a thread that outlives the main one": """
        import threading
        IMPORTS
        buffer = RetryBuffer(directory, sync_interval=None)
        main = threading.current_thread()
        threading.Thread(target=lambda: (main.join(), fill(buffer, range(2, 22)))).start()
    """,
    "no thread to be had": """
        import threading
        IMPORTS
        def refuse(thread):
            raise RuntimeError("can't start new thread")
        threading.Thread.start = refuse
        buffer = RetryBuffer(directory)
        fill(buffer, range(2, 22))
    """,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_nothing_is_lost_repeated_or_printed(tmp_path, ending):
    run_quietly(tmp_path, ENDINGS[ending])
    assert recover(tmp_path / "buffer")[0] == list(range(2, 22))


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_multiprocessing_child_loses_nothing(tmp_path, method):
    source = f"""
        import multiprocessing
        IMPORTS
        buffer = RetryBuffer(directory, sync_interval=None)
        def work():
            fill(buffer, range(20))
        if __name__ == "__main__":
            child = multiprocessing.get_context({method!r}).Process(target=work)
            child.start()
            child.join()
    """
    run_quietly(tmp_path, source)
    assert recover(tmp_path / "buffer")[0] == list(range(20))


def test_daemon_threads_that_never_stop_do_not_hold_up_the_exit(tmp_path):
    source = """
        import itertools, threading
        IMPORTS
        buffer = RetryBuffer(directory)
        fill(buffer, range(20))
        threading.Thread(target=fill, args=(buffer, itertools.count(20)), daemon=True).start()
        def consume():
            while True:
                buffer.lease(1).release()
        threading.Thread(target=consume, daemon=True).start()
    """
    run_quietly(tmp_path, source)
    found = recover(tmp_path / "buffer")[0]
    assert found == list(range(max(len(found), 20)))


def test_threads_that_close_together_all_return(open_buffer, tmp_path):
    for number in range(20):
        buffer = open_buffer()
        fill(buffer, [number])
        threads = [threading.Thread(target=buffer.close, daemon=True) for _ in range(6)]
        for thread in threads:
            thread.start()
        eventually(lambda threads=threads: not any(thread.is_alive() for thread in threads))
    assert recover(tmp_path / "buffer")[0] == list(range(20))


def test_close_does_not_wait_on_a_callback_that_waits_on_the_caller(open_buffer, clock, tmp_path):
    entered, lock, told = threading.Event(), threading.Lock(), []

    def on_drop(drop):
        entered.set()
        with lock:
            told.append(drop.entries)

    buffer = open_buffer(max_age=10, max_entries=3, on_drop=on_drop, clock=clock, store_timeout=2)
    fill(buffer, range(2))
    with lock:
        clock.advance(11)
        assert entered.wait(PATIENCE)
        fill(buffer, range(2, 7))
        buffer.close()
    eventually(lambda: sum(told) == 4)
    assert recover(tmp_path / "buffer", clock=clock)[0] == [4, 5, 6]


def test_a_callback_that_exits_does_not_stop_the_worker(open_buffer, clock):
    called = threading.Event()

    def on_drop(drop):
        called.set()
        raise SystemExit

    buffer = open_buffer(max_age=10, on_drop=on_drop, clock=clock)
    fill(buffer, [0])
    clock.advance(11)
    assert called.wait(PATIENCE)
    fill(buffer, [1])
    buffer.flush()
    assert buffer.stats().disk_entries == 1


def test_entries_that_end_with_the_program_for_want_of_a_disk_tier_are_reported(tmp_path):
    source = """
        IMPORTS
        buffer = RetryBuffer.in_memory()
        fill(buffer, range(3))
    """
    done = subprocess.run(write_program(tmp_path, source), capture_output=True, text=True, timeout=PATIENCE)
    assert "the program is ending with 3 entries that are only in memory" in done.stderr
