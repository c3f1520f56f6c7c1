"""Runs suites, each in a process of its own, and rewrites docs/benchmarks.md once all have results."""

import argparse
import importlib
import logging
import multiprocessing
from pathlib import Path

import msgspec

from bench import page
from bench.harness import Comparison

SUITES = [
    "backlog",
    "footprint",
    "features",
    "scaling",
    "delivery",
    "partitions",
    "otel",
    "exporters",
    "redis_store",
    "cli",
    "soak",
]
ROOT = Path(__file__).parent.parent
SAVED = ROOT / "build" / "bench"


def _run(suite: str, scale: float) -> None:
    logging.getLogger("spillq").setLevel(logging.ERROR)  # some suites drop entries on purpose
    comparisons = []
    for comparison in importlib.import_module(f"bench.{suite}").run(scale):
        print(page.row(comparison), flush=True)
        comparisons.append(comparison)
    if scale == 1:
        SAVED.mkdir(parents=True, exist_ok=True)
        (SAVED / f"{suite}.json").write_bytes(msgspec.json.encode(comparisons))


def _saved(suite: str) -> tuple[str, tuple[str, list[Comparison]]]:
    title, _, method = importlib.import_module(f"bench.{suite}").__doc__.partition("\n\n")
    comparisons = msgspec.json.decode((SAVED / f"{suite}.json").read_bytes(), type=list[Comparison])
    return title.rstrip("."), (method.strip(), comparisons)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"default: {' '.join(SUITES)}")
    parser.add_argument("--scale", type=float, default=1, help="share of the work to do; only 1 is saved")
    parser.add_argument("--page-only", action="store_true", help="rewrite the page from saved results")
    options = parser.parse_args()
    for suite in set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {suite!r}")
    for suite in [] if options.page_only else options.suites or SUITES:
        process = multiprocessing.get_context("fork").Process(target=_run, args=(suite, options.scale))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"the {suite} suite failed")
    if options.scale == 1 and all((SAVED / f"{suite}.json").exists() for suite in SUITES):
        page.write(dict(map(_saved, SUITES)), ROOT / "docs")


if __name__ == "__main__":
    main()
