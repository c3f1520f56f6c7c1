"""The span and log processors, and what a flush says."""

import threading

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from opentelemetry.sdk.trace.sampling import Decision, StaticSampler
from prometheus_client import CollectorRegistry

from spillq import ConfigError, DropReason
from spillq._inspect import inspect
from spillq.otel import (
    BufferedLogExporter,
    BufferedLogProcessor,
    BufferedMetricExporter,
    BufferedSpanExporter,
    BufferedSpanProcessor,
)
from spillq.prometheus import BufferCollector
from tests.otel.conftest import spans
from tests.otel.programs import stored_events
from tests.otel.sdk import LoggerProvider, SimpleLogRecordProcessor
from tests.support import eventually


def traces_through(processor, **options):
    provider = TracerProvider(shutdown_on_exit=False, **options)
    provider.add_span_processor(processor)
    return provider


def emit(provider, count=1):
    tracer = provider.get_tracer("test")
    for number in range(count):
        tracer.start_span(str(number)).end()


def test_one_line_sets_it_up(http_receiver, tmp_path):
    processor = BufferedSpanProcessor(http_receiver.start().url + "/v1/traces", directory=tmp_path)
    provider = traces_through(processor)
    emit(provider, 3)
    assert eventually(lambda: len(http_receiver.names()) == 3)
    emit(provider)
    provider.shutdown()
    assert http_receiver.names() == ["0", "1", "2", "0"]
    assert processor.buffer.closed


def test_a_burst_from_many_threads_arrives_whole_and_in_each_threads_order(http_receiver, export_to):
    http_receiver.start()
    processor = BufferedSpanProcessor(export_to())
    batches = {letter: spans(*(f"{letter}{number}" for number in range(2500))) for letter in "abcdef"}
    threads = [threading.Thread(target=list, args=(map(processor.on_end, it),)) for it in batches.values()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert processor.force_flush()
    names = http_receiver.names()
    for letter, batch in batches.items():
        assert [name for name in names if name[0] == letter] == [span.name for span in batch]


def test_a_buffer_that_takes_nothing_does_not_hold_up_the_program_and_drops_are_counted(
    http_receiver, export_to, caplog
):
    class Stuck(BufferedSpanExporter):
        def export(self, spans):
            released.wait()
            return super().export(spans)

    released, processor = threading.Event(), BufferedSpanProcessor(export_to(Stuck))
    http_receiver.start()
    try:
        for span in spans("a") * 12_000:
            processor.on_end(span)
        assert not processor.force_flush(10)
    finally:
        released.set()
    assert not processor.force_flush()  # some were dropped
    assert processor.force_flush()
    dropped = processor.refused_events["processor"]
    assert 0 < dropped == 12_000 - len(http_receiver.names())
    (registry := CollectorRegistry()).register(BufferCollector(processor))
    samples = [it for family in registry.collect() for it in family.samples]
    assert [it.value for it in samples if it.labels.get("by") == "processor"] == [dropped]
    processor.shutdown()
    assert f"the OTLP processor refused {dropped - 1} spans ({dropped} so far)" in caplog.text


def test_spans_after_shutdown_are_counted(http_receiver, export_to):
    provider = traces_through(processor := BufferedSpanProcessor(export_to()))
    provider.shutdown()
    emit(provider, 3)
    assert processor.buffer.stats().dropped[DropReason.CLOSED].events == 3


def test_a_span_that_is_not_sampled_stays_out(http_receiver, export_to):
    http_receiver.start()
    provider = traces_through(BufferedSpanProcessor(export_to()), sampler=StaticSampler(Decision.RECORD_ONLY))
    emit(provider)
    assert provider.force_flush()
    assert not http_receiver.requests


def test_writing_through_makes_each_span_durable_as_it_ends(http_receiver, export_to, tmp_path):
    emit(traces_through(BufferedSpanProcessor(export_to(sync_interval=0))), 3)
    assert stored_events(tmp_path / "buffer") == {"traces": 3}


def test_a_log_record_arrives_as_it_does_behind_the_sdks_processor(http_receiver, export_to):
    http_receiver.start()
    provider = LoggerProvider(shutdown_on_exit=False)
    provider.add_log_record_processor(BufferedLogProcessor(export_to(BufferedLogExporter)))
    provider.add_log_record_processor(SimpleLogRecordProcessor(export_to(BufferedLogExporter, name="other")))
    with TracerProvider(shutdown_on_exit=False).get_tracer("test").start_as_current_span("a"):
        provider.get_logger("shop", "1.0").emit(body={"paid": True}, attributes={"n": 1}, event_name="order")
    assert provider.force_flush()
    first, second = http_receiver.accepted
    assert first.body == second.body
    assert http_receiver.logs()[0].trace_id


@pytest.mark.parametrize("processor", [BufferedSpanProcessor, BatchSpanProcessor])
def test_a_flush_is_false_when_the_data_is_neither_delivered_nor_durable(
    processor, http_receiver, export_to, tmp_path, monkeypatch
):
    (tmp_path / "state").touch()  # so there is no disk
    provider = traces_through(processor(export_to(directory=None)))
    emit(provider)
    assert not provider.force_flush()
    http_receiver.start()
    assert provider.force_flush()
    assert http_receiver.names() == ["0"]


def test_the_meter_providers_flush_says_so_too(http_receiver, export_to, tmp_path):
    (tmp_path / "state").touch()
    reader = PeriodicExportingMetricReader(export_to(BufferedMetricExporter, directory=None), float("inf"))
    provider = MeterProvider([reader], shutdown_on_exit=False)
    provider.get_meter("test").create_counter("c").add(1)
    assert not provider.force_flush()
    http_receiver.start()
    assert provider.force_flush()


def test_a_dead_letter_is_not_delivered_but_is_durable(http_receiver, export_to, tmp_path):
    http_receiver.start().answer = lambda request: 400
    exporter = export_to(sync_interval=None)
    exporter.export(spans("a"))
    assert not exporter.force_flush()
    assert inspect(tmp_path / "buffer").lane("traces").dead_entries == 1


def test_a_flush_outlasts_a_receivers_short_failure(receiver, export_to):
    receiver.start().script += [receiver.unavailable] * 2
    exporter = export_to()
    exporter.export(spans("a"))
    assert exporter.force_flush()


def test_a_flush_may_have_no_deadline(http_receiver, export_to):
    http_receiver.start()
    emit(provider := traces_through(BufferedSpanProcessor(export_to())))
    assert provider.force_flush(float("inf"))


def test_only_our_own_exporter_is_taken(http_receiver, export_to):
    with pytest.raises(ConfigError, match="BufferedSpanExporter"):
        BufferedSpanProcessor(ConsoleSpanExporter())
    with pytest.raises(ConfigError, match="max_age"):
        BufferedSpanProcessor(export_to(), max_age=1)
