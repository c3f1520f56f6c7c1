"""The contract that every store has to meet, as tests that pytest or unittest can collect."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from spillq import RetryBuffer
from spillq._inspect.lanes import survey
from spillq._records import new_run_id
from spillq.store import (
    Block,
    Fate,
    Marks,
    Segment,
    SegmentGone,
    SegmentKey,
    Store,
    StoreSession,
    Summary,
    Totals,
    summarize,
)

__all__ = ["StoreContract"]


_FOREVER_MS = 1 << 50
_PATIENCE = 20.0
_MARKS = Marks(Totals(3, 6, 300), b"\x00marks\xff")


def _block(first: int, size: int = 1000, at_ms: int = 1000) -> Block:
    """Ten entries' worth of opaque bytes."""
    summary = Summary(first, first + 10, Totals(10, 20, size), 1, at_ms, at_ms)
    return Block(summary.pack(), os.urandom(size))


def _append(session: StoreSession, *blocks: Block, dead: bool = False) -> Segment:
    session.usage()
    segment = session.append(blocks, dead=dead, onto=None)
    session.sync()
    return segment


def _read(session: StoreSession, key: SegmentKey, start: int = 0) -> list[Block]:
    return [Block(bytes(header), bytes(data)) for header, data in session.read(key, start)]


def _fate_of(session: StoreSession, key: SegmentKey) -> Fate | None:
    try:
        _read(session, key)
    except SegmentGone as error:
        return error.fate
    return None


def _claim_all(session: StoreSession) -> list[Segment]:
    """Live and dead. A store may return both kinds whichever is asked for."""
    found: list[Segment] = []
    for dead in (False, True):
        while segments := session.claim(dead=dead):
            found += segments
            _same(len(set(_keys(found))), len(found), "the number of different segments claimed")
    return found


def _keys(segments: Sequence[Segment]) -> list[SegmentKey]:
    return [segment.key for segment in segments]


def _same(actual: object, expected: object, what: str) -> None:
    # Not `assert`, which -O removes and which pytest does not explain outside test modules.
    if actual != expected:
        raise AssertionError(f"{what}: expected {expected!r:.300}, got {actual!r:.300}")


def _soon[T](condition: Callable[[], T], what: str) -> T:
    deadline = time.monotonic() + _PATIENCE
    while not (value := condition()):
        _same(time.monotonic() < deadline, True, f"within {_PATIENCE:g} s, {what}")
        time.sleep(0.01)
    return value


class StoreContract:
    """Subclass it under a name that your test runner collects, and give each test an empty `store`."""

    store: Store

    @contextmanager
    def _sessions(self) -> Iterator[Callable[..., StoreSession]]:
        with ExitStack() as stack:

            def begin(lane: str = "lane", key_id: str = "") -> StoreSession:
                session = self.store.connect(lane)
                stack.callback(session.close)
                session.open(new_run_id(), key_id)
                return session

            yield begin

    def _leave(self, *blocks: Block, dead: bool = False, key_id: str = "") -> list[Segment]:
        """One segment for each block, from a run that has ended."""
        with self._sessions() as begin:
            session = begin(key_id=key_id)
            return [_append(session, block, dead=dead) for block in blocks]

    def _surveyed(self) -> list[Segment]:
        return [segment for run in survey(self.store, "lane") for segment in run.segments]

    def test_a_new_lane_is_empty(self) -> None:
        _same(self._surveyed(), [], "the survey")
        with self._sessions() as begin:
            session = begin()
            _same(_claim_all(session), [], "the claims")
            _same(session.trim(dead=False, before_ms=_FOREVER_MS), None, "a trim")
            _same(dict(session.poll(consuming=True).lost), {}, "what is lost")

    def test_blocks_come_back_from_any_start(self) -> None:
        blocks = [_block(5), _block(15, size=4 << 20), _block(40)]
        with self._sessions() as begin:
            session = begin()
            segment = _append(session, *blocks)
            _same(segment.summary, summarize(blocks), "the summary")
            _same(segment.key[1:], (False, 5), "the key's kind and first entry")
            for start, skipped in ((0, 0), (14, 0), (15, 1), (30, 2), (50, 3)):
                _same(_read(session, segment.key, start), blocks[skipped:], f"the blocks from {start}")

    def test_an_append_onto_a_segment_extends_it_or_starts_another(self) -> None:
        blocks = [_block(0), _block(10)]
        with self._sessions() as begin:
            session = begin()
            first = _append(session, blocks[0])
            second = session.append(blocks[1:], dead=False, onto=first.key)
            expected = blocks if second.key == first.key else blocks[1:]
            _same(second.summary, summarize(expected), "the summary")
            _same(_read(session, second.key), expected, "the blocks")

    def test_what_is_held_is_not_claimed(self) -> None:
        with self._sessions() as begin:
            owner, other = begin(), begin()
            _append(owner, _block(0))
            _same(_claim_all(owner) + _claim_all(other), [], "the claims")

    def test_what_is_left_at_close_goes_to_one_session_with_its_latest_marks(self) -> None:
        block = _block(0)
        with self._sessions() as begin:
            owner = begin()
            segment = _append(owner, block)
            owner.mark(segment.key, Marks(Totals(1, 2, 100), b"earlier"))
            owner.mark(segment.key, _MARKS)
            owner.sync()
        with self._sessions() as begin:
            heir, other = begin(), begin()
            _soon(lambda: heir.poll(consuming=True).claimable, "a poll says that there is something to claim")
            claimed = [(it.key, it.summary, it.marks) for it in _claim_all(heir)]
            _same(claimed, [(segment.key, segment.summary, _MARKS)], "the claims")
            _same(_read(heir, segment.key), [block], "the blocks")
            _same(_claim_all(other), [], "a second session's claims")

    def test_ranks_follow_the_order_of_runs_whatever_their_clocks_say(self) -> None:
        left = [self._leave(_block(0, at_ms=at_ms))[0] for at_ms in (3000, 2000, 1000)]
        with self._sessions() as begin:
            claimed = _claim_all(begin())
        _same(len({segment.rank for segment in claimed}), 3, "the number of ranks")
        _same(_keys(sorted(claimed, key=lambda it: it.rank)), _keys(left), "the segments by rank")

    def test_the_oldest_are_claimed_first(self) -> None:
        left = self._leave(*(_block(first) for first in range(0, 300, 10)))
        with self._sessions() as begin:
            claimed = sorted(_keys(begin().claim(dead=False)))
        _same(claimed, _keys(left)[: max(len(claimed), 1)], "the first claim")

    def test_what_is_released_is_claimed_again(self) -> None:
        left = self._leave(_block(0), _block(10))
        with self._sessions() as begin:
            first, second = begin(), begin()
            first.release(_keys(_claim_all(first)))
            _same(sorted(_keys(_claim_all(second))), _keys(left), "the claims")

    def test_dead_letters_are_numbered_apart_and_claimed_all_at_once(self) -> None:
        live, dead = _block(0), [_block(first) for first in range(0, 200, 10)]
        with self._sessions() as begin:
            session = begin()
            live_key = _append(session, live).key
            keys = [_append(session, block, dead=True).key for block in dead]
            _same(_read(session, live_key) + _read(session, keys[0]), [live, dead[0]], "the blocks")
        with self._sessions() as begin:
            _same(sorted(key for key in _keys(begin().claim(dead=True)) if key.dead), keys, "the claim")

    def test_a_rewrite_keeps_the_summary_and_marks_and_frees_space(self) -> None:
        blocks = [_block(0, size=500_000), _block(10)]
        with self._sessions() as begin:
            session = begin()
            segment = _append(session, *blocks)
            session.mark(segment.key, _MARKS)
            _read(session, segment.key)
            _same(session.rewrite(segment.key, blocks[1:]) < segment.stored_bytes // 2, True, "it shrank")
            _same(_read(session, segment.key), blocks[1:], "the blocks")
            session.sync()
        with self._sessions() as begin:
            claimed = [(it.summary, it.marks) for it in _claim_all(begin())]
            _same(claimed, [(segment.summary, _MARKS)], "the summary and marks")

    def test_usage_covers_all_sessions_and_falls_after_a_delete(self) -> None:
        with self._sessions() as begin:
            owner = begin()
            segment = _append(owner, _block(0, size=500_000))
            _same(begin().usage().used >= segment.stored_bytes >= 500_000, True, "the usage covers it")
            for _ in range(2):  # a delete may be repeated
                owner.delete(segment.key, damaged=False)
            _same(owner.usage().used < 100_000, True, "the usage fell")
        _same(self._surveyed(), [], "the survey")

    def test_a_trim_spares_own_newer_and_other_kinds_of_segments(self) -> None:
        self._leave(_block(0, at_ms=5000))
        with self._sessions() as begin:
            session = begin()
            _append(session, _block(0, at_ms=1000))
            _same(session.trim(dead=False, before_ms=5000), None, "a trim of older entries")
            _same(session.trim(dead=True, before_ms=_FOREVER_MS), None, "a trim of dead letters")
        _same(len(self._surveyed()), 2, "the number of segments")

    def test_the_oldest_is_trimmed_and_its_loss_is_counted_once(self) -> None:
        old, new = self._leave(_block(0, at_ms=1000), _block(10, at_ms=2000))
        with self._sessions() as begin:
            lost = begin().trim(dead=False, before_ms=_FOREVER_MS)
        with self._sessions() as begin:
            heir = begin()
            fates = {key: _fate_of(heir, key) for key in _keys(_claim_all(heir))}
        expected: dict[SegmentKey, Fate | None] = {new.key: None}
        if lost:
            _same(lost, old.live, "the loss")
        else:
            expected[old.key] = Fate.EVICTED
        _same(fates, expected, "what the next session finds")

    def test_a_holder_hears_of_a_trim_and_counts_it(self) -> None:
        with self._sessions() as begin:
            owner, other = begin(), begin()
            old, _ = (_append(owner, _block(first, at_ms=first)) for first in (10, 20))
            _same(other.trim(dead=False, before_ms=_FOREVER_MS), Totals(), "the trimmer's loss")
            lost = _soon(lambda: owner.poll(consuming=False).lost, "a poll reports the loss")
            _same(dict(lost), {old.key: Fate.EVICTED}, "what is lost")
            owner.delete(old.key, damaged=False)
            _same(dict(owner.poll(consuming=False).lost), {}, "what is lost after the delete")

    def test_segments_under_another_key_are_left_alone(self) -> None:
        (plain,), (locked,) = self._leave(_block(0)), self._leave(_block(0), key_id="a" * 16)
        with self._sessions() as begin:
            _same(_keys(_claim_all(begin(key_id="b" * 16))), [plain.key], "the claims with another key")
            claimed = [(it.key, it.key_id) for it in _claim_all(begin(key_id="a" * 16))]
            _same(claimed, [(locked.key, "a" * 16)], "the claims with the key")

    def test_lanes_are_independent(self) -> None:
        self._leave(_block(0, size=500_000))
        with self._sessions() as begin:
            other = begin("lane} {*é")
            _same(_claim_all(other), [], "the claims")
            _same(other.trim(dead=False, before_ms=_FOREVER_MS), None, "a trim")
            _same(other.usage().used < 100_000, True, "the usage leaves the other lane out")

    def test_a_survey_shows_runs_their_holders_and_reports(self) -> None:
        (left,) = self._leave(_block(0), key_id="a" * 16)
        with self._sessions() as begin:
            session = begin()
            held = _append(session, _block(0))
            session.publish(b"report")
            found = {
                run.id: (run.key_id, bool(run.holder), run.report, [it.live for it in run.segments])
                for run in session.survey()
            }
        ended, running = ("a" * 16, False, None, [left.live]), ("", True, b"report", [held.live])
        _same(found, {left.key.run: ended, held.key.run: running}, "the survey")

    def test_a_buffer_keeps_order_attempts_and_dead_letters_across_a_reopen(self) -> None:
        payloads = [b"%06d" % number + os.urandom(500) for number in range(1000)]
        with RetryBuffer[bytes](store=self.store, max_memory_bytes="64KiB") as buffer:
            buffer.push_many(payloads)
            buffer.lease(10).ack()
            buffer.lease(1).dead_letter("refused")
            buffer.lease(2).fail("busy")
        _same(buffer.stats().dropped_entries, 0, "the number of drops")
        with RetryBuffer[bytes](store=self.store, max_memory_bytes="64KiB") as buffer:
            _same([letter.payload for letter in buffer.dead_letters], payloads[10:11], "the dead letters")
            entries = buffer.lease(2000, None).entries
            _same([entry.payload for entry in entries], payloads[11:], "the payloads")
            _same([entry.attempts for entry in entries[:3]], [1, 1, 0], "the attempts")
