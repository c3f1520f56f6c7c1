"""A lane of its own for a destination that must neither share another's nor fail to start."""

import logging
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from spillq._config import resolve
from spillq._delivery.claims import Hold, destinations_here, rivals, traces_in
from spillq._delivery.destinations import Destination
from spillq._errors import SpillqError
from spillq._inspect.lanes import summarize_lane
from spillq._platform.files import make_directories, remove_file
from spillq._platform.threads import Overdue, within
from spillq._settings import BufferSettings
from spillq._storage.lmdb.store import LmdbStore

logger = logging.getLogger("spillq")

_SETTINGS = {"directory", "name", "store_timeout"}


def side_lane(lane: str, destination: Destination) -> str:
    return f"{lane}-{destination.name or destination.url or destination.function}"


@contextmanager
def own_lane(
    storing: Mapping[str, Any], destination: Destination, *, takes_backlog: bool = True, insists: bool = False
) -> Iterator[str]:
    """The lane to open in place of the one in `storing`. It is reserved until the block ends.

    With `takes_backlog`, what an earlier destination left alone is taken over, as for a corrected URL. With
    `insists`, a rival in this very process does not displace it, so that the forwarder refuses.
    """
    settings = resolve(BufferSettings, {name: storing[name] for name in _SETTINGS & storing.keys()})
    directory, lane, seconds = settings.directory, settings.name, settings.store_timeout
    destination = Destination.from_label(destination.label)  # what is not stored cannot find a lane again
    with ExitStack() as held:
        if directory and not (settings.store or storing.get("store")):
            here = destinations_here(directory, lane)
            if not (insists and any(map(destination.differs_from, here))):
                with suppress(OSError, SpillqError, Overdue):  # opening the buffer says what is wrong
                    chosen = within(
                        seconds, lambda: _choose(directory, lane, destination, here, takes_backlog)
                    )
                    lane, hold, others = chosen
                    held.enter_context(closing(hold))
                    warn_of_stranded(directory, others)
        yield lane


def _choose(
    directory: Path, lane: str, destination: Destination, here: list[Destination], takes_backlog: bool
) -> tuple[str, Hold, list[str]]:
    make_directories(directory)
    store, own = LmdbStore(directory), side_lane(lane, destination)
    is_side: Callable[[str], object] = re.compile(re.escape(lane) + "-[0-9a-f]{12}").fullmatch
    with traces_in(directory) as traces:
        sides, others = [it for it in traces if is_side(it.lane)], rivals(traces, lane, destination)
        is_taken = any(it.is_live() for it in others) or any(map(destination.differs_from, here))
        # Once destinations have run side by side, another URL is no longer taken for a corrected one.
        is_kept = others and (sides or not takes_backlog) and summarize_lane(store, lane).entries
        busy = [it for it in sides if it.is_live() or summarize_lane(store, it.lane).entries]
        chosen = own if is_taken or is_kept or any(it.lane == own for it in busy) else lane
        idle = [it for it in sides if it not in busy and it.lane != chosen and chosen == lane]
        hold = Hold(directory, chosen, destination, traces)
        for trace in idle:
            remove_file(trace.path)
    return chosen, hold, sorted({it.lane for it in (*others, *busy)} - {chosen})


def warn_of_stranded(directory: Path, lanes: list[str]) -> None:
    for name in lanes:
        if (lane := summarize_lane(LmdbStore(directory), name)).entries and not lane.owners:
            replay = shlex.join(["spillq", "replay", str(directory), "--lane", name, "--url", "URL"])
            logger.warning(
                "an earlier run, for another URL, left a backlog of %d. To send: `%s`", lane.entries, replay
            )
