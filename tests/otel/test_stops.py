"""What waits in front of the buffer when a program is stopped, frozen or killed."""

import re
import signal

import pytest

from tests.otel.conftest import backlog
from tests.otel.programs import SET_UPS, finished, orders, program, stored_events
from tests.support import eventually

EMIT_AND_WAIT = """
    for _ in range(200):
        order()
    print(flush=True)
    while True:
        time.sleep(0.05)
"""


def terminated(running):
    with running as process:
        process.stdout.readline()
        process.terminate()
        output, errors = process.communicate(timeout=60)
    assert process.returncode == -signal.SIGTERM, errors
    assert "Traceback" not in errors
    return output


@pytest.mark.parametrize("set_up", ["no code", "our processors", "batch processors"])
def test_sigterm_in_an_outage_loses_nothing(set_up, http_receiver, tmp_path):
    terminated(program(set_up, EMIT_AND_WAIT, tmp_path))
    assert stored_events(tmp_path) == {"traces": 200, "logs": 200, "metrics": 1}
    http_receiver.start()
    finished(program(set_up, "", tmp_path))
    assert orders(http_receiver) == (200, 200, 200)


def test_sigterm_delivers_to_a_receiver_that_fails_once(receiver, tmp_path):
    code = "import gc; gc.freeze()\nif True:" + EMIT_AND_WAIT
    receiver.start().script += [receiver.unavailable] * 3
    terminated(program("batch processors", code, tmp_path, OTEL_BLRP_SCHEDULE_DELAY=60_000))
    assert orders(receiver) == (200, 200, 200)


def test_sigterm_waits_for_the_sdk_to_let_go_of_its_locks(http_receiver, tmp_path):
    code = """
        import os, signal
        class Amount(int):
            def __radd__(self, total):  # the SDK adds with its lock held
                os.kill(os.getpid(), signal.SIGTERM)
                return total + int(self)
        order()
        print(flush=True)
        counter.add(Amount(6))
        while True:
            time.sleep(0.05)
    """
    http_receiver.start()
    with program("our processors", code, tmp_path) as process:
        assert process.wait(60) == -signal.SIGTERM
    assert orders(http_receiver) == (1, 1, 7)


def test_another_exporter_that_hangs_does_not_keep_ours_from_a_sigterm(http_receiver, tmp_path):
    code = """
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter
        traces = TracerProvider()
        hanging = ConsoleSpanExporter(formatter=lambda _: time.sleep(999))
        traces.add_span_processor(BatchSpanProcessor(hanging))
        traces.add_span_processor(BatchSpanProcessor(BufferedSpanExporter()))
        tracer = traces.get_tracer("app")
    """
    http_receiver.start()
    terminated(program("batch processors", code.replace("\n    ", "\n") + EMIT_AND_WAIT, tmp_path))
    assert orders(http_receiver) == (200, 200, 200)


def test_a_pool_that_is_terminated_keeps_its_spans_and_does_not_repeat_the_parents_counts(
    http_receiver, tmp_path
):
    code = """
        import multiprocessing
        def work(_):
            tracer.start_span("order").end()
        counter.add(5)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(work, range(10))
    """
    http_receiver.start()
    finished(program("our processors", code, tmp_path))
    assert orders(http_receiver) == (10, 0, 5)


FLUSH_AND_FREEZE = """
    import os, signal
    from opentelemetry import metrics, trace
    if "traces" not in globals():
        traces, meters = trace.get_tracer_provider(), metrics.get_meter_provider()
        api = sys.modules.get("opentelemetry.logs") or sys.modules["opentelemetry._logs"]
        logs = api.get_logger_provider()
    for _ in range(20):
        order()
    if all([provider.force_flush() for provider in (meters, logs, traces)]):
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("set_up", SET_UPS)
def test_a_providers_flush_delivers_before_it_returns(set_up, http_receiver, tmp_path):
    http_receiver.start()
    with program(set_up, FLUSH_AND_FREEZE, tmp_path, SPILLQ_LINGER="1h") as process:
        assert process.wait(60) == -signal.SIGKILL, process.stderr.read()
    assert orders(http_receiver) == (20, 20, 20)


@pytest.mark.parametrize("set_up", ["our processors", "batch processors"])
def test_a_providers_flush_in_an_outage_stores_before_it_returns(set_up, http_receiver, tmp_path):
    variables = {"SPILLQ_SYNC_INTERVAL": "none", "SPILLQ_BACKOFF_BASE": "1ms"}
    with program(set_up, FLUSH_AND_FREEZE, tmp_path, **variables) as process:
        assert process.wait(60) == -signal.SIGKILL, process.stderr.read()
    assert stored_events(tmp_path) == {"traces": 20, "logs": 20, "metrics": 1}


@pytest.mark.parametrize("set_up", ["no code", "our processors"])
def test_spans_and_logs_reach_the_disk_without_the_sdks_delay(set_up, http_receiver, tmp_path):
    never = dict.fromkeys(["OTEL_BSP_SCHEDULE_DELAY", "OTEL_BLRP_SCHEDULE_DELAY"], 3_600_000)
    with program(set_up, EMIT_AND_WAIT, tmp_path, **never) as process:
        process.stdout.readline()
        eventually(lambda: stored_events(tmp_path) == {"traces": 200, "logs": 200, "metrics": 0})


def test_a_burst_arrives_whole_with_no_code(http_receiver, tmp_path):
    code = """
        sys.setswitchinterval(1)  # as when other threads keep the interpreter busy
        for _ in range(30_000):
            tracer.start_span("order").end()
    """
    http_receiver.start()
    assert finished(program("no code", code, tmp_path)) == ""
    assert orders(http_receiver) == (30_000, 0, 0)


def answering_after(receiver, seconds):
    def answer(request):
        receiver.ending.wait(seconds)
        return receiver.success()

    receiver.start().answer = answer


def test_a_stop_waits_for_the_answer_of_a_slow_receiver_so_that_nothing_is_repeated(http_receiver, tmp_path):
    answering_after(http_receiver, 2.5)
    terminated(program("our processors", EMIT_AND_WAIT.replace("200", "1"), tmp_path))
    assert orders(http_receiver) == (1, 1, 1)
    assert not any(stored_events(tmp_path).values())


def test_a_stop_begins_no_request_that_it_would_have_to_abandon(http_receiver, export_to, tmp_path):
    answering_after(http_receiver, 0.3)
    exporter = export_to(batch_entries=1, close_timeout=3)
    backlog(exporter, "x" * 30).shutdown()
    assert 0 < len(http_receiver.requests) == 30 - stored_events(tmp_path / "buffer")["traces"] < 30


@pytest.mark.parametrize(
    "stop", ["os.kill(os.getpid(), 15); time.sleep(60)", "pass"], ids=["sigterm", "exit"]
)
def test_a_stop_does_not_wait_for_room_and_every_span_is_stored_or_counted(stop, http_receiver, tmp_path):
    code = f"""
        import os
        for _ in range(600):
            tracer.start_span("order").end()
        counter.add(1)
        meters.force_flush(0.1e3)
        counter.add(1)
        {stop}
    """
    variables = {"SPILLQ_WHEN_FULL": "block", "SPILLQ_MAX_ENTRIES": 1, "SPILLQ_BLOCK_TIMEOUT": "1h"}
    with program("our processors", code, tmp_path, SPILLQ_BACKOFF_BASE="1ms", **variables) as process:
        errors = process.communicate(timeout=25)[1]
    dropped = re.findall(r"buffer 'traces': dropped \d+ entries \((\d+) events", errors)
    assert 0 < sum(map(int, dropped)) == 600 - stored_events(tmp_path)["traces"]


def test_a_worker_that_cannot_read_the_directory_flushes_once_its_own_data_is_delivered(
    http_receiver, tmp_path
):
    code = """
        import os
        directory = os.environ["SPILLQ_DIRECTORY"]
        os.rename(directory, directory + "-moved")
        open(directory, "w").close()
        if not os.fork():
            order()
            os._exit(not traces.force_flush(3_600_000))
        os._exit(bool(os.wait()[1]))
    """
    http_receiver.start()
    finished(program("our processors", code, tmp_path / "buffer"))
    assert orders(http_receiver)[0] == 1


def test_a_forked_child_leaves_an_outage_to_its_parent(http_receiver, tmp_path):
    code = """
        import multiprocessing, os
        traces.shutdown()
        tracer = (traces := TracerProvider()).get_tracer("app")
        traces.add_span_processor(processor := BufferedSpanProcessor())
        processor.forwarder.pause()  # so that every request is the child's
        def work():
            processor.forwarder.resume()
            tracer.start_span("order").end()
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
        os._exit(0)
    """
    http_receiver.start().answer = lambda request: 503
    finished(program("our processors", code, tmp_path, SPILLQ_BACKOFF_BASE=2))
    assert (len(http_receiver.requests), stored_events(tmp_path)["traces"]) == (1, 1)


def test_sigterm_is_taken_again_with_the_first_item_after_an_event_loop_has_let_it_go(
    http_receiver, tmp_path
):
    code = """
        import asyncio, os
        async def main():
            asyncio.get_running_loop().add_signal_handler(15, print)
            order()
        asyncio.run(main())
        order()
        os.kill(os.getpid(), 15)
        time.sleep(60)
    """
    http_receiver.start()
    with program("our processors", code, tmp_path, SPILLQ_SYNC_INTERVAL=5) as process:
        assert process.wait(50) == -signal.SIGTERM
    assert orders(http_receiver) == (2, 2, 2)
