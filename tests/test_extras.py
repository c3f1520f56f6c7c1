"""What importing an integration says when its extra is not installed."""

import subprocess
import sys

import pytest

import spillq


@pytest.mark.parametrize(
    ("extra", "package"), [("otel", "opentelemetry"), ("prometheus", "prometheus_client")]
)
def test_a_missing_extra_is_named(extra, package):
    program = f"""
import sys
sys.modules[{package!r}] = None
try:
    import spillq.{extra}
except ModuleNotFoundError as error:
    print(*error.__notes__)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert result.stdout.strip() == f"spillq.{extra} needs spillq's `{extra}` extra"


@pytest.mark.parametrize("name", spillq.__all__)
def test_each_public_name_is_one_of_ours(name):
    assert getattr(spillq, name).__module__.startswith("spillq.")
