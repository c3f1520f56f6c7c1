"""What waits in front of the buffer when a program is stopped, frozen or killed."""

import signal

import pytest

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
