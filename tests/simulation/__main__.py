"""Runs seeds, prints each failure, and sums up what really happened."""

import argparse
import gc
import multiprocessing
import os
import random
import signal
import sys
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial

from spillq import RetryBuffer
from tests.simulation.processes import Hang, adopt_orphans
from tests.simulation.sabotage import BROKEN
from tests.simulation.scenario import Scenario
from tests.simulation.walk import Walk
from tests.simulation.world import World


def simulate(buffer_class, seed):
    rng = random.Random(seed)
    scenario = Scenario.choose(rng)
    with World(scenario, buffer_class) as world:
        try:
            Walk(world, scenario, rng).run()
        except (Hang, TimeoutError) as error:
            world.report("hang", error)
        except Exception as error:
            error.add_note(f"in seed {seed}")
            raise
    world.counts["seeds with no tmpfs, and so no neighbour"] += not world.volume.is_real
    return seed, scenario, world.violations, world.steps, world.counts


def become_driver():
    adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that it unmounts and reaps
    for name in [name for name in os.environ if name.startswith("SPILLQ_")]:
        del os.environ[name]
    gc.freeze()  # or each actor's first collection copies the whole heap


def print_failure(seed, scenario, violations, steps, most_steps):
    print(f"seed {seed} FAILED: {scenario}")
    for kind, message in violations.items():
        print(f"  {kind}: {message}")
    if most_steps:
        first = min(int(message.split()[1].rstrip(":")) for message in violations.values())
        for number, step in list(enumerate(steps[:first], 1))[-most_steps:]:
            print(f"    {number:3} {step}")
    sys.stdout.flush()


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=100, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many to run at once")
    parser.add_argument("--steps", type=int, default=12, help="how many to show before a violation")
    parser.add_argument("--until", metavar="KIND", help="stop at the first violation of this kind")
    parser.add_argument("--broken", choices=BROKEN, help="run a buffer that is broken in this way")
    return parser.parse_args()


def main():
    options = parse_arguments()
    run = partial(simulate, BROKEN.get(options.broken, RetryBuffer))
    seeds = range(options.first, options.first + options.seeds)
    totals, seeds_by_kind, ran, failed, began = Counter(), defaultdict(list), 0, 0, time.monotonic()
    become_driver()
    with ExitStack() as stack:
        each = map
        if options.jobs > 1:
            each = stack.enter_context(
                multiprocessing.get_context("fork").Pool(options.jobs, become_driver)
            ).imap
        for seed, scenario, violations, steps, counts in each(run, seeds):
            totals += counts
            ran, failed = ran + 1, failed + bool(violations)
            if violations:
                print_failure(seed, scenario, violations, steps, options.steps)
            for kind in violations:
                seeds_by_kind[kind].append(seed)
            if options.until in violations:
                break
    print("\nWhat happened:")
    for name, count in sorted(totals.items()):
        print(f"{count:10} {name}")
    if seeds_by_kind:
        print("\nSeeds with each kind of violation:")
    for kind, found in sorted(seeds_by_kind.items()):
        print(f"{len(found):10} {kind}, such as {found[:6]}")
    seconds, cpu = time.monotonic() - began, sum(os.times()[:4])
    print(f"\n{failed} of {ran} seeds failed in {seconds:.0f} s, with {cpu / max(ran, 1):.2f} s of CPU each")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
