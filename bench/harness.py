"""Timing contenders side by side. Each suite is a module with `run(scale) -> Iterator[Comparison]`."""

import gc
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

ROUNDS = 3


@dataclass
class Comparison:
    """One piece of work. The first of `figures` is spillq's; `against` names the one it is judged by."""

    work: str
    unit: str
    figures: dict[str, float]
    against: str | None = None
    target: float | None = None  # for the ratio; with nothing `against`, for the figure itself
    lower_is_better: bool = False
    extra: dict[str, str] = field(default_factory=dict)

    @property
    def own(self) -> float:
        return next(iter(self.figures.values()))

    @property
    def ratio(self) -> float | None:
        """Above 1 is a win."""
        if not self.against:
            return None
        other = self.figures[self.against]
        return other / self.own if self.lower_is_better else self.own / other

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        if self.ratio is not None:
            return self.ratio >= self.target
        return self.own <= self.target if self.lower_is_better else self.own >= self.target


class Stopwatch:
    """Adds up the time spent in its `with` blocks, so that setting up and checking are left out."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.seconds = 0.0
        self._clock = clock

    def __enter__(self) -> None:
        self._started = self._clock()

    def __exit__(self, *_: object) -> None:
        self.seconds += self._clock() - self._started


Contender = Callable[[Path, Stopwatch], int]
"""Does the work once in an empty directory, checks the outcome, and returns how many items it handled."""


def rates(
    contenders: dict[str, Contender], rounds: int = ROUNDS, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    """Median items a second. Contenders take turns, so that a slow spell of the machine hits them all."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            directory = Path(tempfile.mkdtemp(prefix="spillq-bench-"))
            try:
                gc.collect()
                watch = Stopwatch(clock)
                samples[name].append(contender(directory, watch) / watch.seconds)
            finally:
                shutil.rmtree(directory, ignore_errors=True)
    return {name: statistics.median(values) for name, values in samples.items()}


def compare(
    work: str,
    contenders: dict[str, Contender],
    *,
    against: str | list[str] | None = None,
    target: float | None = None,
    unit: str = "entries/s",
    rounds: int = ROUNDS,
) -> Comparison:
    """Time the contenders. Of several names in `against`, the fastest counts."""
    figures = rates(contenders, rounds)
    if isinstance(against, list):
        against = max(against, key=figures.__getitem__)
    return Comparison(work, unit, figures, against, target)
