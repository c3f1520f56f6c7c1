"""Runs seeds, prints each failure, and sums up what really happened."""

import argparse
import logging
import multiprocessing
import os
import sys
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial

from spillq.aio import AsyncForwarder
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
    return seed, next(iter(world.violations), None), "\n".join(lines), world.counts


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation.delivery", description=__doc__)
    parser.add_argument("--seeds", type=int, default=100, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many to run at once")
    parser.add_argument("--requests", type=int, default=12, help="how many to show before a violation")
    parser.add_argument("--until", metavar="KIND", help="stop at the first violation of this kind")
    parser.add_argument("--broken", choices=BROKEN, help="run a forwarder that is broken in this way")
    return parser.parse_args()


def main():
    options = parse_arguments()
    for name in [name for name in os.environ if name.startswith("SPILLQ_")]:
        del os.environ[name]
    logging.getLogger("spillq").propagate = False
    seeds = range(options.first, options.first + options.seeds)
    totals, seeds_by_kind, ran, began = Counter(), defaultdict(list), 0, time.monotonic()
    with ExitStack() as stack:
        each = stack.enter_context(multiprocessing.Pool(options.jobs)).imap if options.jobs > 1 else map
        for seed, kind, text, counts in each(partial(simulate, options), seeds):
            totals += counts
            ran += 1
            if kind:
                print(text, flush=True)
                seeds_by_kind[kind].append(seed)
                if kind == options.until:
                    break
    print("\nWhat happened:")
    for name, count in sorted(totals.items()):
        print(f"{count:10} {name}")
    if seeds_by_kind:
        print("\nSeeds with each kind of violation:")
    for kind, found in sorted(seeds_by_kind.items()):
        print(f"{len(found):10} {kind}, such as {found[:6]}")
    failed, cpu = sum(map(len, seeds_by_kind.values())), sum(os.times()[:4]) / max(ran, 1)
    print(
        f"\n{failed} of {ran} seeds failed in {time.monotonic() - began:.0f} s, with {cpu:.2f} s of CPU each"
    )
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
