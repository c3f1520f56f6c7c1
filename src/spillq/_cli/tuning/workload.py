"""The traffic to size for, and payloads that compress as it does."""

import math
import random
import string
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from spillq import ConfigError
from spillq._cli.lines import LineCutter
from spillq._format.chunk import ENTRY_OVERHEAD
from spillq._units import MIB, parse_duration, parse_number

MOST_SAMPLE_BYTES = 16 * MIB

_KINDS_OF_BYTE = (
    *(text.encode() for text in (string.digits, "abcdef", "ABCDEF")),
    *(text[6:].encode() for text in (string.ascii_lowercase, string.ascii_uppercase)),
    bytes(range(0x80, 0x100)),
)


def parse_rate(value: object) -> float:
    """Entries a second, from a number or text such as `500/s`, `20/min` or `1/10s`."""
    number, _, period = str(value).partition("/")
    period = period.strip() or "s"
    seconds = parse_duration(period if period[0].isdigit() else f"1{period}")
    if not (rate := parse_number(number)) or not seconds:
        raise ValueError("it must be above zero")
    return rate / seconds


@dataclass(frozen=True)
class Workload:
    rate: float  # entries a second
    outage: float  # seconds
    entry_size: float  # the mean
    sample: list[bytes] = field(default_factory=list, repr=False)

    @classmethod
    def from_sample(cls, rate: float, outage: float, path: Path) -> Workload:
        with path.open("rb") as file:
            data = file.read(MOST_SAMPLE_BYTES)
        cutter = LineCutter(str(path), MOST_SAMPLE_BYTES)
        lines = cutter.feed(data)
        if len(data) < MOST_SAMPLE_BYTES or not lines:
            lines += cutter.finish()
        if not (lines := [line for line in lines if line]):
            raise ConfigError(f"the sample {path} is empty; it should hold one entry a line")
        return cls(rate, outage, sum(map(len, lines)) / len(lines), lines)

    @property
    def entries(self) -> int:
        """How many arrive during the outage."""
        return math.ceil(self.rate * self.outage)

    @property
    def entry_cost(self) -> float:
        return self.entry_size + ENTRY_OVERHEAD

    @property
    def largest_entry(self) -> int:
        return max(map(len, self.sample), default=math.ceil(self.entry_size))

    def payloads(self) -> Iterator[bytes]:
        """Endless. With no sample they are random, which is the worst case for the disk."""
        rng = random.Random(0)
        for lap in count():
            if not self.sample:
                yield rng.randbytes(round(self.entry_size))
            elif not lap:
                yield from self.sample
            else:
                # A sample that is merely repeated compresses to nothing, so each lap has its own alphabet.
                shuffled = (bytes(rng.sample(kind, len(kind))) for kind in _KINDS_OF_BYTE)
                alphabet = bytes.maketrans(b"".join(_KINDS_OF_BYTE), b"".join(shuffled))
                yield from (line.translate(alphabet) for line in self.sample)
