import gc
import os
from contextlib import ExitStack

import hypothesis
import pytest

from spillq import RetryBuffer
from spillq.testing import FakeClock
from tests.volume import Volume

hypothesis.settings.register_profile(
    "steady",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("steady")


def pytest_collection_finish():
    """A full garbage collection of all that the tests import would stop every thread for a long while."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_settings_from_the_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SPILLQ_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def mount(tmp_path):
    """Mounts a small file system on `tmp_path`."""
    with ExitStack() as volumes:
        yield lambda *options: volumes.enter_context(Volume(tmp_path, *options))


@pytest.fixture
def open_buffer(tmp_path):
    """Opens buffers on one directory, `tmp_path / "buffer"`, and closes them after the test."""
    opened = []

    def open_(**settings):
        opened.append(RetryBuffer(tmp_path / "buffer", **settings))
        return opened[-1]

    yield open_
    for buffer in opened:
        buffer.close()
