"""The command that runs the simulation of delivery."""

import logging
import sys

from spillq.aio import AsyncForwarder
from tests.simulation.command import Outcome, parse_arguments, run_seeds
from tests.simulation.delivery.sabotage import BROKEN
from tests.simulation.delivery.world import World


def simulate(options, seed):
    world = World(seed, BROKEN.get(options.broken, AsyncForwarder))
    try:
        world.run()
    except Exception as error:
        error.add_note(f"in seed {seed}")
        raise
    lines = [f"seed {seed} FAILED: {world.scenario}"]
    lines += [f"    {it}" for it in world.requests[max(len(world.requests) - options.requests, 0) :]]
    lines += [f"  {kind}: {message}" for kind, message in world.violations.items()]
    return Outcome(list(world.violations)[:1], "\n".join(lines), world.counts)


def silence_the_log():
    logging.getLogger("spillq").propagate = False


if __name__ == "__main__":
    options = parse_arguments(__package__, shown="requests", subject="forwarder", broken=BROKEN)
    sys.exit(run_seeds(options, simulate, silence_the_log))
