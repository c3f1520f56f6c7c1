"""What the commands of both simulations share: the options, the running of seeds, and the summary."""

import argparse
import multiprocessing
import os
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple


class Outcome(NamedTuple):
    """Of one seed."""

    kinds: list[str]  # of its violations
    text: str  # to print if there are any
    counts: Counter


def parse_arguments(package, *, shown, subject, broken):
    parser = argparse.ArgumentParser(
        prog=f"python -m {package}",
        description="Runs seeds, prints each failure, and sums up what really happened.",
    )
    parser.add_argument("--seeds", type=int, default=100, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many to run at once")
    parser.add_argument(f"--{shown}", type=int, default=12, help="how many to show before a violation")
    parser.add_argument("--until", metavar="KIND", help="stop at the first violation of this kind")
    parser.add_argument("--broken", choices=broken, help=f"run a {subject} that is broken in this way")
    return parser.parse_args()


def run_seeds(options, simulate, prepare):
    """Return whether any failed. Each process calls `prepare()`, and then `simulate(options, seed)`."""
    for name in [name for name in os.environ if name.startswith("SPILLQ_")]:
        del os.environ[name]
    seeds = range(options.first, options.first + options.seeds)
    totals, seeds_by_kind, ran, failed, began = Counter(), defaultdict(list), 0, 0, time.monotonic()
    prepare()
    with ExitStack() as stack:
        each = map
        if options.jobs > 1:
            each = stack.enter_context(multiprocessing.get_context("fork").Pool(options.jobs, prepare)).imap
        for seed, outcome in zip(seeds, each(partial(simulate, options), seeds), strict=True):
            totals += outcome.counts
            ran, failed = ran + 1, failed + bool(outcome.kinds)
            if outcome.kinds:
                print(outcome.text, flush=True)
            for kind in outcome.kinds:
                seeds_by_kind[kind].append(seed)
            if options.until in outcome.kinds:
                break
    _print_totals(totals, seeds_by_kind)
    seconds, cpu = time.monotonic() - began, sum(os.times()[:4])
    print(f"\n{failed} of {ran} seeds failed in {seconds:.0f} s, with {cpu / max(ran, 1):.2f} s of CPU each")
    return bool(failed)


def _print_totals(totals, seeds_by_kind):
    print("\nWhat happened:")
    for name, count in sorted(totals.items()):
        print(f"{count:10} {name}")
    if seeds_by_kind:
        print("\nSeeds with each kind of violation:")
    for kind, found in sorted(seeds_by_kind.items()):
        print(f"{len(found):10} {kind}, such as {found[:6]}")
