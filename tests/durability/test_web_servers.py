"""Real servers that fork, patch the standard library, or raise SIGTERM again after their graceful stop."""

import http.client
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.durability.harness import PATIENCE, recover, write_program
from tests.support import eventually

APP = """
    if os.environ["PATCH"]:
        from gevent import monkey
        monkey.patch_all()
    IMPORTS
    from spillq import Forwarder, Unavailable
    buffer = RetryBuffer(directory, sync_interval=3600)

    def send(batch):
        if not os.path.exists("online"):
            raise Unavailable("not yet")
        with open("delivered", "a") as file:
            file.write("".join(f"{int(data[:8])} " for data in batch.payloads))

    if os.environ["FORWARD"]:
        import logging
        logging.getLogger("spillq").setLevel(logging.ERROR)
        forwarder = Forwarder(buffer, send, backoff_base=0.02, backoff_max=0.05)

    def wsgi(environ, start_response):
        buffer.push(payload(number := int(environ["PATH_INFO"][1:])))
        if number % 10 == 0:
            buffer.sync()
        start_response("200 OK", [])
        return [b"ok"]

    async def asgi(scope, receive, send):
        if scope["type"] == "http":
            buffer.push(payload(int(scope["path"][1:])))
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body", "body": b"ok"})
"""

GUNICORN = "gunicorn --no-control-socket --log-level warning --bind fd://{fd}"
SERVERS = {
    "uvicorn": "uvicorn --log-level warning --lifespan off --fd {fd} program:asgi",
    "uvicorn with workers": "uvicorn --log-level warning --lifespan off --fd {fd} --workers 2 program:asgi",
    "uvicorn under gunicorn": f"{GUNICORN} -k uvicorn_worker.UvicornWorker program:asgi",
    "uvicorn under gunicorn, preloaded": f"{GUNICORN} --preload -k uvicorn_worker.UvicornWorker program:asgi",
    "gevent, patched after the fork": f"{GUNICORN} --preload -k gevent program:wsgi",
    "gevent, patched before the import": f"{GUNICORN} --preload -k gevent program:wsgi",
}


@pytest.mark.parametrize("forwarding", [False, True], ids=["storing", "forwarding"])
@pytest.mark.parametrize("server", SERVERS)
def test_a_graceful_stop_loses_nothing_with_no_line_of_code(tmp_path, server, forwarding):
    write_program(tmp_path, APP)
    delivered = tmp_path / "delivered"
    delivered.touch()
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def request(number):
            connection = http.client.HTTPConnection(*listener.getsockname(), timeout=PATIENCE / 4)
            try:
                connection.request("GET", f"/{number}")
                assert connection.getresponse().read() == b"ok"
            finally:
                connection.close()

        process = subprocess.Popen(
            [sys.executable, "-m", *SERVERS[server].format(fd=listener.fileno()).split()],
            cwd=tmp_path,
            env={**os.environ, "PATCH": "1" * ("before" in server), "FORWARD": "1" * forwarding},
            pass_fds=[listener.fileno()],
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            request(0)
            with ThreadPoolExecutor(5) as pool:
                list(pool.map(request, range(1, 25)))
                if forwarding:
                    (tmp_path / "online").touch()
                    eventually(lambda: len(delivered.read_text().split()) >= 25)
                    (tmp_path / "online").unlink()
                list(pool.map(request, range(25, 50)))
            process.terminate()
            assert "Traceback" not in process.communicate(timeout=PATIENCE)[1]
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.communicate()
    assert sorted([*map(int, delivered.read_text().split()), *recover(tmp_path / "buffer")[0]]) == list(
        range(50)
    )
