"""Opt-in, since MLflow is large: set MLFLOW_COMMAND to the `mlflow` program of any environment."""

import os
import signal
import subprocess

import pytest
import urllib3
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from spillq import RetryBuffer
from spillq._inspect import inspect
from tests.otel import outage
from tests.otel.conftest import spans
from tests.prometheus.programs import answers
from tests.support import eventually, free_port

COMMAND = os.environ.get("MLFLOW_COMMAND")
OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


@pytest.mark.skipif(not COMMAND, reason="opt-in: set MLFLOW_COMMAND to an mlflow program")
@pytest.mark.timeout(400)
def test_mlflow_returns_the_replayed_traces(tmp_path, export_to):
    port, directory = free_port(), tmp_path / "buffer"
    url = f"http://127.0.0.1:{port}"
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "SPILLQ_DIRECTORY": str(directory)}
    with outage.running("spillq", "killed", 40, 0.5, variables | {"OTEL_BSP_SCHEDULE_DELAY": "50"}):
        eventually(lambda: inspect(directory).lane("traces").events == 40)
    with RetryBuffer(directory, name="traces") as stored:
        request = ExportTraceServiceRequest.FromString(b"".join(entry.payload for entry in stored.entries()))
    sent = {span.trace_id.hex() for group in request.resource_spans for span in group.scope_spans[0].spans}

    options = ["--host=127.0.0.1", f"--port={port}", "--workers=1", "--backend-store-uri=sqlite:///ml.db"]
    mlflow = subprocess.Popen(
        [COMMAND, "server", *options], cwd=tmp_path, env=os.environ | OFFLINE, start_new_session=True
    )
    try:
        exporter = export_to(
            endpoint=url + "/v1/traces", headers={"x-mlflow-experiment-id": "0"}, backoff_max=1, timeout=60
        )
        exporter.export(live := spans("live"))
        eventually(lambda: answers(url + "/health"), timeout=300)
        assert exporter.forwarder.drain(60), exporter.forwarder.status()
        place = {"type": "MLFLOW_EXPERIMENT", "mlflow_experiment": {"experiment_id": "0"}}
        search = url + "/api/3.0/mlflow/traces/search"
        found = urllib3.request("POST", search, json={"locations": [place]}, timeout=60).json()["traces"]
    finally:
        os.killpg(mlflow.pid, signal.SIGKILL)
        mlflow.wait()
    assert len(sent) == 40
    assert {it["trace_id"].removeprefix("tr-") for it in found} == sent | {f"{live[0].context.trace_id:032x}"}
