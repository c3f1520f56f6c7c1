import os
import socket
import subprocess
import sys
import time

import pytest
import urllib3

from tests.http.pages import examples, run_example
from tests.otel import outage
from tests.otel.programs import finished, orders, program, stored_events
from tests.otel.receiver import HttpReceiver
from tests.otel.sdk import for_this_sdk
from tests.support import eventually

PROMPT = dict.fromkeys(
    ["OTEL_BSP_SCHEDULE_DELAY", "OTEL_BLRP_SCHEDULE_DELAY", "OTEL_METRIC_EXPORT_INTERVAL"], "50"
)


def test_all_signals_survive_an_outage_and_a_kill(receiver, tmp_path):
    def wait_for_sync_interval():
        eventually(lambda: {(events := stored_events(tmp_path))["traces"], events["logs"]} == {200})
        time.sleep(1)  # for the last metric points, whose number is not known

    variables = PROMPT | {"SPILLQ_SYNC_INTERVAL": "0.2"}
    outage.run("spillq", receiver, tmp_path, 200, 0.3, wait_for_sync_interval, lambda: None, **variables)

    assert outage.arrived(receiver, "killed") == outage.arrived(receiver, "survivor") == (200, 200, 200)
    emitted = [(label, number) for label in ("killed", "survivor") for number in range(200)]
    spans, logs = receiver.spans(), receiver.logs()
    assert [(span.name, span.attributes[0].value.int_value) for span in spans] == emitted
    assert [(log.body.string_value, log.attributes[0].value.int_value) for log in logs] == emitted
    assert [(it.trace_id, it.span_id) for it in logs] == [(it.trace_id, it.span_id) for it in spans]
    assert not any(stored_events(tmp_path).values())


@pytest.mark.parametrize("healthy", [True, False])
def test_a_short_script_delivers_or_stores_everything_and_exits_promptly(receiver, tmp_path, healthy):
    if healthy:
        receiver.start()
    with outage.running("spillq", "short", 20, 0, {"SPILLQ_DIRECTORY": str(tmp_path)}) as process:
        process.stdin.close()
        assert process.wait(7) == 0  # the stock exporters would spend longer than this on each signal
    if healthy:
        assert outage.arrived(receiver, "short") == (20, 20, 20)
    else:
        assert stored_events(tmp_path) == {"traces": 20, "logs": 20, "metrics": 1}


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_STATE_HOME moves the state directory on Linux")
def test_variables_alone_switch_it_on(receiver, tmp_path):
    receiver.start()
    finished(program("no code", "order()", None, OTEL_SERVICE_NAME="shop"))
    assert orders(receiver) == (1, 1, 1)
    assert sorted(stored_events(tmp_path / "state/spillq/shop")) == ["logs", "metrics", "traces"]


WEB_APP = """
import os
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from spillq.otel import BufferedSpanExporter

provider, exporter = TracerProvider(), BufferedSpanExporter(backoff_max=0.1)
provider.add_span_processor(BatchSpanProcessor(exporter))
provider.get_tracer("web").start_span("preload").end()
provider.force_flush()
exporter.force_flush()  # so that the master has used its connection before it forks

def app(environ, start_response):
    provider.get_tracer("web").start_span(environ["PATH_INFO"]).end()
    start_response("200 OK", [])
    return [b"%d" % os.getpid()]
"""


def test_gunicorn_preload(receiver, tmp_path):
    (tmp_path / "web.py").write_text(WEB_APP)
    receiver.start().answer = lambda request: receiver.unavailable
    variables = PROMPT | {"SPILLQ_DIRECTORY": str(tmp_path / "buffer"), "HOME": str(tmp_path)}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--preload", "--workers=2", "--max-requests=4", f"--bind=fd://{listener.fileno()}"]
        master = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options, "web:app"],
            cwd=tmp_path,
            env=os.environ | variables | {"XDG_RUNTIME_DIR": str(tmp_path)},
            pass_fds=[listener.fileno()],
        )
        try:
            url, paths = f"http://127.0.0.1:{listener.getsockname()[1]}", [f"/{n}" for n in range(10)]
            workers = {urllib3.request("GET", url + path, timeout=30).data for path in paths}
            assert len(workers) > 2  # so some have ended during the outage
            receiver.answer = lambda request: receiver.success()
            eventually(lambda: len(receiver.names()) > len(paths))
        finally:
            master.terminate()
            master.wait(60)
    assert sorted(receiver.names()) == [*paths, "preload"]


def test_importing_spillq_loads_no_integration():
    code = "import sys, spillq; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "spillq" in loaded
    assert not {"opentelemetry", "grpc", "urllib3", "prometheus_client"} & set(loaded)


@pytest.mark.parametrize("code", examples("opentelemetry.md"), ids=lambda code: str(len(code)))
def test_the_documented_examples_deliver(code, tmp_path):
    with HttpReceiver().start() as receiver:
        run_example(for_this_sdk(code), receiver.url, tmp_path)
    assert receiver.spans() or (receiver.metrics() and receiver.logs())
