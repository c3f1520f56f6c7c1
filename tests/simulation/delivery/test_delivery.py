"""A short delivery simulation, and proof that its oracle can fail."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from spillq.aio import AsyncForwarder
from tests.simulation.delivery.sabotage import BROKEN
from tests.simulation.delivery.world import World


def simulate(seed, forwarder_class=AsyncForwarder):
    world = World(seed, forwarder_class)
    world.run()
    return world


@pytest.mark.parametrize("seed", range(20))
def test_the_promises_of_delivery_hold(seed):
    world = simulate(seed)
    assert not world.violations, str(world.scenario)


def test_a_seed_always_runs_the_same_way():
    def requests(hash_seed):
        code = (
            f"from {__name__} import simulate; print(*simulate(1304).requests)"  # five tenants, four at once
        )
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output(
            [sys.executable, "-c", code], cwd=Path(__file__).parents[3], env=environment
        )

    assert requests("1") == requests("2")


@pytest.mark.parametrize("kind", BROKEN)
def test_the_oracle_catches_a_broken_forwarder(kind):
    first = {"lost": 35, "too-soon": 28, "out-of-order": 14, "held-up": 8, "stalled": 5}.get(
        kind, 0
    )  # to save time
    assert any(kind in simulate(seed, BROKEN[kind]).violations for seed in range(first, first + 150))
