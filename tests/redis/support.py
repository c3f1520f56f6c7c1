import os

from spillq.redis import RedisStore
from spillq.store import Block, Summary, Totals
from tests.support import noise


def block(first):
    return Block(Summary(first, first + 1, Totals(1, 1, 100), 0, 1, 1).pack(), os.urandom(100))


def numbered(start, end, size=200):
    return [noise(number, size) for number in range(start, end)]


def stored(url, lane="default", *, dead=False):
    session = RedisStore(url).connect(lane)
    try:
        return [it for run in session.survey() for it in run.segments if it.key.dead == dead]
    finally:
        session.close()


def stored_entries(url, **options):
    return sum(segment.live.entries for segment in stored(url, **options))
