"""The command that runs the simulation of the buffer."""

import gc
import random
import signal
import sys

from spillq import RetryBuffer
from tests.simulation.command import Outcome, parse_arguments, run_seeds
from tests.simulation.processes import Hang, adopt_orphans
from tests.simulation.sabotage import BROKEN
from tests.simulation.scenario import Scenario
from tests.simulation.walk import Walk
from tests.simulation.world import World


def simulate(options, seed):
    rng = random.Random(seed)
    scenario = Scenario.choose(rng)
    with World(scenario, BROKEN.get(options.broken, RetryBuffer)) as world:
        try:
            Walk(world, scenario, rng).run()
        except (Hang, TimeoutError) as error:
            world.report("hang", error)
        except Exception as error:
            error.add_note(f"in seed {seed}")
            raise
    world.counts["seeds with no tmpfs, and so no neighbour"] += not world.volume.is_real
    lines = [f"seed {seed} FAILED: {scenario}"]
    lines += [f"  {kind}: {message}" for kind, message in world.violations.items()]
    if world.violations and options.steps:
        first = min(int(message.split()[1].rstrip(":")) for message in world.violations.values())
        steps = list(enumerate(world.steps[:first], 1))
        lines += [f"    {number:3} {step}" for number, step in steps[-options.steps :]]
    return Outcome(list(world.violations), "\n".join(lines), world.counts)


def become_driver():
    adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that it unmounts and reaps
    gc.freeze()  # or each actor's first collection copies the whole heap


if __name__ == "__main__":
    options = parse_arguments(__package__, shown="steps", subject="buffer", broken=BROKEN)
    sys.exit(run_seeds(options, simulate, become_driver))
