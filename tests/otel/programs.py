"""Programs in processes of their own, set up in code or by `opentelemetry-instrument`."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import dedent

from spillq._inspect import inspect
from tests.otel.sdk import LOGGING_VARIABLES, for_this_sdk

INSTRUMENT = Path(sys.executable).with_name("opentelemetry-instrument")
NO_CODE = {f"OTEL_{name}_EXPORTER": "spillq" for name in ("TRACES", "METRICS", "LOGS")} | LOGGING_VARIABLES
DELTAS = {"OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "delta"}

UNCHANGED = """
import logging, sys, time
from opentelemetry import metrics, trace
tracer, counter = trace.get_tracer("app"), metrics.get_meter("app").create_counter("order")

def order():
    with tracer.start_as_current_span("order"):
        logging.getLogger("app").warning("order")
        counter.add(1)
"""

_IN_CODE = """
import sys, time
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor, SimpleLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from spillq.otel import *

traces, logs = TracerProvider(), LoggerProvider()
traces.add_span_processor({})
logs.add_log_record_processor({})
meters = MeterProvider([PeriodicExportingMetricReader(BufferedMetricExporter())])
tracer, logger = traces.get_tracer("app"), logs.get_logger("app")
counter = meters.get_meter("app").create_counter("order")

def order():
    with tracer.start_as_current_span("order"):
        logger.emit(body="order")
        counter.add(1)
"""
SET_UPS = {
    "no code": UNCHANGED,
    "our processors": _IN_CODE.format("BufferedSpanProcessor()", "BufferedLogProcessor()"),
    "batch processors": _IN_CODE.format(
        "BatchSpanProcessor(BufferedSpanExporter())", "BatchLogRecordProcessor(BufferedLogExporter())"
    ),
    "simple processors": _IN_CODE.format(
        "SimpleSpanProcessor(BufferedSpanExporter())", "SimpleLogRecordProcessor(BufferedLogExporter())"
    ),
}


@contextmanager
def started(command, variables, **options):
    """A process, which is killed with its children when the block ends."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    with subprocess.Popen(
        command, env=environment, text=True, start_new_session=True, **pipes | options
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def program(set_up, code, directory, **variables):
    """Runs `code`, which can call `order()` for one span, one log record and one increment."""
    command = [sys.executable, "-c", for_this_sdk(SET_UPS[set_up]) + dedent(code)]
    variables |= DELTAS | ({"SPILLQ_DIRECTORY": directory} if directory else {})
    if set_up == "no code":
        return started([INSTRUMENT, *command], NO_CODE | variables)
    return started(command, variables)


def finished(running):
    """What a program wrote to stderr, once it has ended well."""
    with running as process:
        errors = process.communicate(timeout=100)[1]
    assert process.returncode == 0, errors
    return errors


def orders(receiver, span="order"):
    """Spans, log records and increments that arrived, with any repeats."""
    points = [point for it in receiver.metrics() if it.name == "order" for point in it.sum.data_points]
    bodies = [record.body.string_value for record in receiver.logs()]
    return receiver.names().count(span), bodies.count("order"), sum(point.as_int for point in points)


def stored_events(directory):
    return {lane.name: lane.events for lane in inspect(directory).lanes}
