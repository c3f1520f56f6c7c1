import json
import logging
import subprocess
import sys
import threading
from datetime import datetime
from decimal import Decimal

import pytest

from spillq import ConfigError, DropReason, Forwarder, RetryBuffer
from spillq.logging import BufferHandler
from tests.support import drain, eventually


@pytest.fixture
def buffer():
    with RetryBuffer.in_memory(max_memory_bytes="1MiB") as opened:
        yield opened


@pytest.fixture
def attach():
    """Attaches handlers to the root logger, which lets everything through."""
    root, handlers = logging.getLogger(), []
    level = root.level
    root.setLevel(logging.DEBUG)

    def attach_(handler):
        handlers.append(handler)
        root.addHandler(handler)
        return handler

    yield attach_
    root.setLevel(level)
    for handler in handlers:
        root.removeHandler(handler)
        handler.close()


def logger_for(handler):
    logger = logging.Logger("app")  # outside the hierarchy, where pytest's handler raises for a bad record
    logger.addHandler(handler)
    return logger


def test_a_record_has_its_message_exception_and_extras(buffer):
    logger = logger_for(BufferHandler(buffer, "INFO"))
    logger.debug("below the level")
    try:
        raise KeyError("gone")
    except KeyError:
        extra = {"price": Decimal("1.5"), "at": datetime(2030, 1, 1), "tags": {(1, 2): {3}}, "level": 7}
        logger.exception("order %d failed", 12, extra=extra, stack_info=True)
    [record] = drain(buffer)
    assert (record["message"], record["level"], record["logger"]) == ("order 12 failed", "ERROR", "app")
    assert record["exception"].endswith("KeyError: 'gone'")
    assert record["function"] in record["stack"]
    assert record["extra"] == {
        "price": "1.5",
        "at": "2030-01-01T00:00:00",
        "tags": {"(1, 2)": [3]},
        "level": 7,
    }


def test_extras_are_found_after_a_filter_has_removed_a_standard_field(buffer):
    handler = BufferHandler(buffer)
    handler.addFilter(lambda record: vars(record).pop("module"))
    logger_for(handler).warning("paid", extra={"customer": "c-7", "order": 12})
    assert buffer.pop()["extra"] == {"customer": "c-7", "order": 12}


def test_awkward_records_are_kept_and_are_valid_json(buffer, capsys):
    class Unprintable:
        def __str__(self):
            logger.error("from inside __str__")
            raise RuntimeError

    logger = logger_for(BufferHandler(buffer))
    loop = []
    loop += [loop] * 50
    logger.info("%d", "not a number")
    logger.info(Unprintable())
    logger.info("\udcff", extra={"bad": Unprintable(), "nan": float("nan"), "big": 1 << 99, "loop": loop})
    first, second, third = json.loads(json.dumps(drain(buffer), allow_nan=False))
    assert first["message"] == "%d (not formatted: TypeError)"
    assert "Unprintable" in second["message"]
    assert (third["message"], third["extra"]["nan"], third["extra"]["big"]) == ("\udcff", "nan", 1 << 99)
    assert not capsys.readouterr().err


def test_filters_formatters_and_ignored_loggers_apply(buffer, attach):
    handler = attach(BufferHandler(buffer, ignore=["noisy"]))
    handler.addFilter(lambda record: record.msg != "filtered")
    handler.setFormatter(logging.Formatter("%(name)s: %(message)s"))
    for name in ("noisy", "noisy.child", "spillq", "spillquery"):
        logging.getLogger(name).info("hello")
    logging.info("filtered")
    assert [record["message"] for record in drain(buffer)] == ["spillquery: hello"]


@pytest.mark.parametrize("when_full", ["drop_oldest", "raise"])
def test_what_does_not_fit_is_counted_and_nothing_is_raised(when_full):
    buffer = RetryBuffer.in_memory(max_memory_bytes="64KiB", max_entries=2, when_full=when_full)
    logger = logger_for(BufferHandler(buffer))
    for message in ("x" * 100_000, "a", "b", "c"):
        logger.info(message)
    assert buffer.stats().dropped_entries == 2
    buffer.close()
    logger.info("late")
    assert buffer.stats().dropped[DropReason.CLOSED].entries == 3


def test_what_a_send_logs_does_not_feed_back(buffer, attach):
    attach(BufferHandler(buffer))
    sent = []

    def send(batch):
        logging.getLogger("client").info("POST 200")
        sent.extend(batch.payloads)

    with Forwarder(buffer, send, linger=0) as forwarder:
        logging.info("only this")
        assert forwarder.drain(20)
    assert [record["message"] for record in sent] == ["only this"]


def test_threads_keep_their_order(tmp_path):
    handler = BufferHandler(directory=tmp_path, max_memory_bytes="64KiB")
    logger = logger_for(handler)
    threads = [threading.Thread(target=lambda: [logger.info(n) for n in range(500)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    handler.close()
    with RetryBuffer(tmp_path) as reopened:
        records = drain(reopened)
    for thread in threads:
        assert [int(it["message"]) for it in records if it["thread"] == thread.name] == list(range(500))


PROGRAM = """
import logging.config, sys
directory, url, message = sys.argv[1:]
handler = {"class": "spillq.logging.BufferHandler", "directory": directory, "url": url, "batch_entries": 9,
           "max_memory_bytes": "64KiB", "http": {"headers": {"X-Key": "k"}}}
logging.config.dictConfig({"version": 1, "disable_existing_loggers": False, "handlers": {"q": handler},
                           "root": {"level": "DEBUG", "handlers": ["q"]}})
logging.info(message + " 1")
logging.config.dictConfig({"version": 1, "disable_existing_loggers": False})  # as a web server would
logging.info(message + " 2")
logging.info("x" * 100_000)
"""


def test_dict_config_through_an_outage_and_a_restart(server, tmp_path):
    def run(message):
        command = [sys.executable, "-c", PROGRAM, tmp_path, server.url, message]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stderr

    server.answer = lambda request: 503
    assert "dropped" in run("down")  # with no other handler, our own warnings go to stderr
    server.answer = lambda request: 200
    run("up")
    lines = b"".join(request.body for request in server.accepted).splitlines()
    assert [json.loads(line)["message"] for line in lines] == ["down 1", "down 2", "up 1", "up 2"]
    assert server.accepted[0].headers["x-key"] == "k"


def test_a_handler_that_is_thrown_away_closes_what_it_opened(tmp_path):
    handler = BufferHandler(directory=tmp_path, send=lambda batch: None)
    buffer, forwarder = handler.buffer, handler.forwarder
    del handler
    eventually(lambda: buffer.closed and forwarder.closed)


def test_bad_arguments_are_named(buffer, tmp_path):
    for arguments, named in [
        ({}, "directory"),
        ({"buffer": str(tmp_path)}, "directory="),
        ({"buffer": buffer, "name": "x"}, "name"),
        ({"buffer": buffer, "linger": 1}, "linger"),
        ({"directory": tmp_path, "max_disk": 1}, "max_disk"),
    ]:
        with pytest.raises(ConfigError, match=named):
            BufferHandler(**arguments)


RECONFIGURED = """
import gc, logging.config, sys
directory, url = sys.argv[1:]
for path in "/typo", "/right":
    handler = {"class": "spillq.logging.BufferHandler", "directory": directory, "url": url + path}
    logging.config.dictConfig({"version": 1, "handlers": {"q": handler}, "root": {"handlers": ["q"]}})
    logging.warning("logged for " + path)
gc.collect()
sys.stdin.read()
"""


def test_a_second_dict_config_can_correct_the_url(server, tmp_path):
    server.answer = lambda request: 200 if request.path == "/right" else 404
    with subprocess.Popen([sys.executable, "-c", RECONFIGURED, tmp_path, server.url], stdin=subprocess.PIPE):
        eventually(lambda: any(b"logged for /typo" in request.body for request in server.accepted))
