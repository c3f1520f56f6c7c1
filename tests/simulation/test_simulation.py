"""A short simulation, and proof that its oracle can fail."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.sabotage import BROKEN

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it watches processes through /proc")


def simulate(*arguments):
    """In a fresh interpreter, because the driver forks and so must have no threads."""
    command = [sys.executable, "-m", "tests.simulation", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert not done.stderr
    return done


def test_the_promises_hold_when_faults_combine():
    done = simulate("--seeds=30")
    assert done.returncode == 0, done.stdout
    for event in (
        "SIGKILLs at work",
        "SIGTERMs at",
        "forks",
        "failing disks",
        "bursts",
        "dropped: disk_full",
    ):
        assert event in done.stdout


@pytest.mark.parametrize("kind", BROKEN)
def test_the_oracle_catches_a_broken_buffer(kind):
    first = {"memory-grew": 7, "lost-at-kill": 62}.get(kind, 1)  # seeds that show it soon
    done = simulate(f"--broken={kind}", f"--until={kind}", f"--first={first}", "--seeds=150")
    assert done.returncode == 1
    assert f"\n  {kind}: " in done.stdout
