"""A short delivery simulation, and proof that its oracle can fail."""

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
    first, second = (simulate(15) for _ in range(2))
    assert first.scenario.forwarder["concurrency"] > 1
    assert first.counts["pushes onto a backlog on disk"]
    assert list(map(str, first.requests)) == list(map(str, second.requests))


@pytest.mark.parametrize("kind", BROKEN)
def test_the_oracle_catches_a_broken_forwarder(kind):
    first = {"lost": 35, "too-soon": 28, "out-of-order": 14, "held-up": 8, "stalled": 5}.get(
        kind, 0
    )  # to save time
    assert any(kind in simulate(seed, BROKEN[kind]).violations for seed in range(first, first + 150))
