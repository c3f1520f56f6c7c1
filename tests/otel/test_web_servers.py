"""A FastAPI application with no code of ours in it, under the servers that people run it with."""

import socket
import sys
from contextlib import contextmanager

import pytest
import urllib3

from tests.otel.programs import DELTAS, INSTRUMENT, NO_CODE, UNCHANGED, orders, started, stored_events
from tests.otel.receiver import HttpReceiver
from tests.otel.sdk import HAS_STABLE_LOGS
from tests.support import eventually

APP = f"""{UNCHANGED}
import functools
import a2wsgi, fastapi

app = fastapi.FastAPI()

@app.get("/order")
async def place_order():
    order()

adapter = functools.cache(lambda: a2wsgi.ASGIMiddleware(app))  # its thread has to start in the worker

def wsgi(environ, start_response):
    return adapter()(environ, start_response)
"""

UVICORN = "uvicorn --log-level warning --fd {fd}"
GUNICORN = "gunicorn --no-control-socket --log-level warning --bind fd://{fd} --workers 2"
SERVERS = {
    "uvicorn": f"{UVICORN} shop:app",
    "uvicorn with workers": f"{UVICORN} --workers 3 shop:app",
    "gunicorn with sync workers": f"{GUNICORN} --preload shop:wsgi",
    "gunicorn with gevent workers": f"{GUNICORN} -k gevent shop:wsgi",
    "gunicorn with uvicorn workers": f"{GUNICORN} -k uvicorn_worker.UvicornWorker shop:app",
}


@contextmanager
def serving(server, directory, variables):
    """Gives a function that places an order, and stops the server with SIGTERM afterwards."""
    (directory / "shop.py").write_text(APP)
    variables = NO_CODE | DELTAS | {"SPILLQ_DIRECTORY": directory / "buffer"} | variables
    with socket.create_server(("127.0.0.1", 0)) as listener, urllib3.PoolManager() as pool:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/order"
        command = [INSTRUMENT, sys.executable, "-m", *SERVERS[server].format(fd=listener.fileno()).split()]

        def order():
            answer = pool.request("GET", url, headers={"connection": "close"}, timeout=90, retries=False)
            assert answer.status == 200

        with started(command, variables, cwd=directory, pass_fds=[listener.fileno()]) as process:
            yield order
            process.terminate()
            errors = process.communicate(timeout=90)[1]
    assert "spillq/" not in errors, errors


@pytest.mark.parametrize("server", SERVERS)
def test_every_signal_arrives_through_an_outage_a_sigterm_and_a_restart(server, tmp_path):
    if server == "uvicorn with workers" and not HAS_STABLE_LOGS:
        pytest.skip("the oldest opentelemetry-instrument does not reach processes that are spawned")
    with HttpReceiver() as receiver:
        with serving(server, tmp_path, receiver.environment()) as order:
            for _ in range(200):
                order()
        receiver.start()
        with serving(server, tmp_path, receiver.environment()):
            eventually(lambda: min(orders(receiver)) >= 200, 60)
    assert orders(receiver) == (200, 200, 200)
    assert not any(stored_events(tmp_path / "buffer").values())


def test_a_forked_uvicorn_worker_that_exports_only_metrics_keeps_them_at_sigterm(tmp_path):
    with HttpReceiver().start() as receiver:
        variables = receiver.environment() | {"OTEL_TRACES_EXPORTER": "none", "OTEL_LOGS_EXPORTER": "none"}
        with serving("gunicorn with uvicorn workers", tmp_path, variables) as order:
            for _ in range(20):
                order()
    assert orders(receiver) == (0, 0, 20)
