"""The logging handler

The logging handlers get the same `logger.info` calls with one extra. `FileHandler` writes a line of text with
the same fields. `QueueHandler` only hands the record to a listener thread, which writes that line; neither
syncs its file. spillq's records are read back from a reopened buffer. The limit is `NullHandler`.
"""

import logging
import logging.handlers
import queue
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from bench.harness import Comparison, Stopwatch, compare
from spillq import RetryBuffer
from spillq.logging import BufferHandler

_LINE = (
    "%(created)f %(levelname)s %(name)s %(message)s %(pathname)s %(lineno)d %(funcName)s"
    " %(process)d %(threadName)s %(customer)s"
)


def run(scale: float) -> Iterator[Comparison]:
    count = max(int(40_000 * scale), 1)
    handlers = {
        "spillq": _to_buffer,
        "FileHandler": _to_file,
        "QueueHandler": _to_queue,
        "limit": _to_nowhere,
    }
    yield compare(
        "logger.info",
        {name: partial(contender, count) for name, contender in handlers.items()},
        against=["FileHandler", "QueueHandler"],
        target=1.2,
        unit="records/s",
    )


def _log(handler: logging.Handler, count: int, watch: Stopwatch) -> None:
    logger = logging.getLogger("bench.shop")
    logger.propagate, logger.handlers = False, [handler]
    logger.setLevel(logging.INFO)
    with watch:
        for number in range(count):
            logger.info("order %d paid in %d ms", number, number % 500, extra={"customer": "c-7"})
    logger.handlers = []


def _to_buffer(count: int, directory: Path, watch: Stopwatch) -> int:
    handler = BufferHandler(directory=directory)
    _log(handler, count, watch)
    handler.close()
    with RetryBuffer(directory) as stored:
        assert len(stored.pop_many(count + 1)) == count
    return count


def _to_nowhere(count: int, _: Path, watch: Stopwatch) -> int:
    _log(logging.NullHandler(), count, watch)
    return count


def _through_file(count: int, directory: Path, log: Callable[[logging.Handler], None]) -> int:
    handler = logging.FileHandler(directory / "log")
    handler.setFormatter(logging.Formatter(_LINE))
    log(handler)
    handler.close()
    assert (directory / "log").read_bytes().count(b"\n") == count
    return count


def _to_file(count: int, directory: Path, watch: Stopwatch) -> int:
    return _through_file(count, directory, lambda handler: _log(handler, count, watch))


def _to_queue(count: int, directory: Path, watch: Stopwatch) -> int:
    def log(handler: logging.Handler) -> None:
        records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        listener = logging.handlers.QueueListener(records, handler)
        listener.start()
        _log(logging.handlers.QueueHandler(records), count, watch)
        listener.stop()

    return _through_file(count, directory, log)
