"""The operations that add entries."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate

from spillq._buffer.operations import admission
from spillq._buffer.operations.admission import Mode, check_size, deadline_of, make_room, mode_of
from spillq._buffer.operations.closing import tally_if_exiting
from spillq._buffer.state import Outcome, SegmentState, State, Steps, Task
from spillq._errors import BufferClosed, BufferFull, EntryTooLarge, StoreError
from spillq._format.chunk import ENTRY_OVERHEAD, Meta, Position, entry_cost, weigh
from spillq._records import PushManyResult, PushResult, entry_id


def push(
    state: State,
    data: bytes,
    meta: Meta | None,
    wait: float | None,
    or_in_memory: bool = False,
    on_pending: Callable[[Position, str], object] | None = None,
) -> Steps[PushResult]:
    """`on_pending` gets the entry's position and id at once, since it may leave before the push ends."""
    state.ensure_open()
    cost = entry_cost(data, meta)
    check_size(state, len(data), cost)
    key = meta.key if meta else b""
    if key and state.segments.unindexed:
        yield from state.jobs.wait_for(Task.KEYS)
    holder = key and state.holder_of(key)
    segment = holder and state.live.find(*holder)
    if holder and isinstance(segment, SegmentState) and segment.next_time <= state.cutoff:
        yield from state.jobs.wait_for(Task.LOAD, state.live, segment, holder)  # which may expire it
        holder = state.holder_of(key)
    if not holder:
        yield from make_room(state, 1, cost, deadline_of(state, wait), mode_of(state))
        holder = key and state.holder_of(key)  # another thread may have pushed it meanwhile
    if holder:
        state.ledger.count_duplicate()
        name, seqs = state.segments.origins.id_parts(*holder), range(0)
    else:
        seq = state.admit(data, meta)
        name, seqs = (state.run.id, seq), range(seq, seq + 1)
    if on_pending:
        on_pending(holder or (state.run, seqs.start), entry_id(*name))
    if state.write_through:
        yield from _write_through(state, seqs, or_in_memory)
    return PushResult(*name, bool(holder), dropped=state.ledger.take_unreported())


def _write_through(state: State, seqs: range, or_in_memory: bool) -> Steps[None]:
    """Make new entries durable, or take them back and raise."""
    state.ledger.count_undecided(len(seqs))
    try:
        error = (yield from state.jobs.wait_for(Task.COMMIT)).error
    finally:
        state.ledger.count_undecided(-len(seqs))
    if not (error := error or state.lack_of_copies(among=seqs)):
        if state.exiting:  # memory will not last, so an eviction has to count these as lost
            state.spill(state.live, seqs.stop, dropping=True)
            yield from tally_if_exiting(state)
        return
    if state.settings.sync_interval == 0 and not or_in_memory:
        for part in state.live.memory.between(seqs.start, seqs.stop):
            state.evict(state.live, part, Outcome.TAKEN_BACK)
        raise StoreError(f"the push could not be made durable: {error}") from error
    if state.exiting:
        yield from state.overflow.flush(dropping=True)
        yield from tally_if_exiting(state)


def offer(state: State, data: bytes, meta: Meta | None, wait: float | None) -> Steps[PushResult]:
    try:
        return (yield from push(state, data, meta, wait, or_in_memory=True))
    except EntryTooLarge, BufferFull, BufferClosed:
        state.drop_offered(data, meta)
        yield from tally_if_exiting(state)
        return PushResult("", 0, dropped=state.ledger.take_unreported())


def check_late_push(state: State, data: bytes, meta: Meta | None, pending: int) -> None:
    """Raise now for an interrupting push that its turn might refuse, since nobody would hear it then."""
    state.ensure_open()
    check_size(state, len(data), cost := entry_cost(data, meta))
    # Beside itself: fast pushes that are not yet counted, earlier ones like it, and the interrupted call's.
    entries = 1 + pending - state.pending + len(state.late_pushes) + 1
    room = admission.room_of(state, mode_of(state))
    if not state.may_drop and (full := admission.limit_in_the_way(state, room, entries, entries * cost)):
        raise admission.refuse(state, full)


def offer_late(state: State, data: bytes, meta: Meta | None) -> Steps[None]:
    """Finish a push that interrupted the buffer. Its caller has gone, so the next result has its losses."""
    state.ledger.report_again((yield from offer(state, data, meta, 0.0)).dropped)


def push_many(
    state: State, payloads: list[bytes], metas: list[Meta | None], wait: float | None, or_in_memory: bool
) -> Steps[PushManyResult]:
    """With `or_in_memory`, the entries need no room on disk, and stay in memory if it fails."""
    state.ensure_open()
    settings = state.settings
    deadline = deadline_of(state, wait)
    mode = Mode.MEMORY_ONLY if or_in_memory and not state.may_drop else mode_of(state)
    _, _, cost = weigh(payloads, metas)
    most_entries = settings.max_entries or len(payloads)
    most_cost = min(state.budget.block_cost, settings.max_memory_bytes)
    slices = [(len(payloads), cost)] if payloads else []
    if cost > most_cost or len(payloads) > most_entries:
        slices = _slices(state, payloads, metas, most_entries, most_cost)
    seqs: list[range] = []
    start = 0
    try:
        if settings.when_full == "raise" and len(slices) > 1:  # all or nothing
            yield from make_room(state, len(payloads), cost, deadline, mode, check_only=True)
        for end, slice_cost in slices:
            yield from make_room(state, end - start, slice_cost, deadline, mode)
            first = state.admit_many(payloads[start:end], metas[start:end], slice_cost)
            seqs.append(range(first, first + end - start))
            if state.write_through:
                yield from _write_through(state, seqs[-1], or_in_memory)
            start = end
    except (BufferFull, StoreError) as error:
        error.accepted = start
        if isinstance(error, BufferFull):
            state.ledger.count_refused(len(payloads) - start - 1)
        raise
    return PushManyResult(state.run.id, seqs, dropped=state.ledger.take_unreported())


def _slices(
    state: State, payloads: list[bytes], metas: list[Meta | None], most_entries: int, most_cost: int
) -> list[tuple[int, int]]:
    """Cut a batch into slices that each fit a block, as (end, cost)."""
    # The entries of a batch share their attrs and events, so they have the same overhead.
    overhead = ENTRY_OVERHEAD + (metas[0].cost if metas[0] else 0)
    sizes = list(map(len, payloads))
    check_size(state, max(sizes), max(sizes) + overhead)
    costs = [0, *accumulate(map(overhead.__add__, sizes))]
    slices, start = [], 0
    while start < len(payloads):
        end = bisect_right(costs, costs[start] + most_cost, start) - 1
        end = min(max(end, start + 1), start + most_entries)
        slices.append((end, costs[end] - costs[start]))
        start = end
    return slices
