"""A lane as an onlooker sees it."""

from collections import defaultdict

from spillq._storage.protocol import RunInfo, Segment
from spillq.redis._layout import SURVEY, Keys, Row
from spillq.redis._server import Link

_PAGE = 500  # segments for each call, so that a long backlog does not hold the server up


def survey(link: Link, keys: Keys) -> list[RunInfo]:
    segments: dict[bytes, list[Segment]] = defaultdict(list)
    holders: dict[bytes, list[bytes]] = defaultdict(list)
    alive: set[bytes] = set()
    facts: dict[bytes, bytes] = {}
    for kind in ("live", "dead"):
        start = b"-"
        while start:
            page, runs, fields = link.run(SURVEY, keys, kind, start, _PAGE)
            alive.update(runs)
            facts.update(zip(fields[::2], fields[1::2], strict=True))
            for _, holder, row in page:
                if (segment := Row(*row).segment).stored_bytes:
                    segments[segment.key.run.encode()].append(segment)
                    holders[segment.key.run.encode()].append(holder)
            start = b"(" + page[-1][0] if len(page) == _PAGE else b""

    def describe(run: bytes) -> RunInfo:
        own = segments[run]
        holder = next((holder for holder in (run, *holders[run]) if holder in alive), None)
        process = facts.get(b"process:" + holder, holder).decode(errors="replace") if holder else None
        key_id = own[0].key_id if own else facts.get(b"key:" + run, b"").decode()
        return RunInfo(run.decode(), key_id, process, own, facts.get(b"report:" + run))

    ranked = sorted(segments, key=lambda run: segments[run][0].rank)
    return [describe(run) for run in ranked + sorted(alive.difference(ranked))]
