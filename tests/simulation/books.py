"""The oracle for entries: each that was accepted has exactly one fate, unless a promise says otherwise."""

from collections import Counter

from tests.simulation.records import Entry, Life
from tests.simulation.scenario import ENTRY_OVERHEAD

_PUSHES = ("push", "offer", "push_many")
_MOVES = ("dead_letter", "fail", "requeue")
_FOR_ROOM = ("disk_full", "spill_failed")


class Books:
    def __init__(self, scenario, room, report, counts):
        self._scenario, self._room, self._report, self._counts = scenario, room, report, counts
        self._write_through = scenario.sync_interval == 0
        self._entries, self._by_id, self._lives, self._lineages = {}, {}, {}, {}
        self._unnamed = Counter()  # entries and bytes that were dropped without an id that we know
        self._unheard = Counter()  # entries and bytes that may have gone in a call that a signal cut short
        self._spare_unnamed = 0  # how many of the unnamed may have come back
        self._last_in_audit = None  # by lineage, once the audit has begun
        # Of the current step:
        self._most_pending = self._pushed_bytes = 0
        self._overlapping = self._only_requeuing = False

    # What the driver tells

    def note_restart(self, old, new):
        self._lineages[new] = self._lineages.get(old, old)

    def lineage_of(self, number):
        first = self._lineages.get(number, number)
        return [first, *(life for life, lineage in self._lineages.items() if lineage == first)]

    def has_ended(self, number):
        return self._life(number).ended

    def begin_audit(self):
        self._last_in_audit = {}

    def note_interval(self):
        """A whole `sync_interval` has passed, and the workers have come to rest."""
        for life in self._living():
            if not self._was_troubled_lately(life):
                life.unrecorded.clear()
                life.unrecorded_unnamed = 0
                if self._scenario.sync_interval is not None:
                    life.undurable.clear()

    def note_death(self, number):
        life = self._lives.get(number)
        if not life or life.ended:
            return
        self._counts[f"{life.signal}s" + (" at work" if life.was_busy else " at rest")] += 1
        for call in life.calls.values():
            self._cut_short(life, call)
        in_memory = self._in_memory(life)
        if life.signal == "SIGTERM":
            self._expose(in_memory, "lost-at-sigterm")
        else:
            self._expose(in_memory, "lost-write-through" if self._write_through else "lost-at-kill")
            self._allow_for_kill(life, in_memory)
        self._end(life)

    # What a signal excuses

    def _cut_short(self, life, call):
        if call.op == "pop":
            self._unheard["entries"] += call.most  # taken, but never returned
        elif call.op in ("ack", "discard"):
            for entry in self._known(call.numbers):
                entry.may_be_lost = True  # it may have taken effect

    def _in_memory(self, life):
        """All that can be in its memory, if the limit holds: the newest, and what it has had in hand."""
        found, cost = set(life.touched), 0
        for entry in reversed(life.pushed):
            if entry.accepted and not entry.fates and entry not in found:
                cost += entry.size + ENTRY_OVERHEAD
                if cost > self._scenario.max_memory_bytes:
                    break
                found.add(entry)
        return found

    def _allow_for_kill(self, life, in_memory):
        scenario, room = self._scenario, self._room
        # At rest, all that has left memory is written or counted. At work, `on_drop` may not have heard yet.
        window = set(life.undurable) if life.was_busy else life.undurable & in_memory
        if scenario.may_drop and room.crowded_at > max(life.synced_at, life.began_at - 1):
            window |= in_memory  # their copies may have been evicted
        for entry in window:
            entry.may_be_lost = True
        if life.was_busy and room.was_crowded_lately:  # a kill right at an eviction
            if scenario.may_drop:
                self._unheard["bytes"] += (
                    self._pushed_bytes + scenario.max_memory_bytes + scenario.segment_bytes
                )
            for entry in self._entries.values():
                entry.may_be_lost |= entry.may_be_dead  # these are evicted under any policy
        if life.was_busy and scenario.may_drop and self._may_be_at_max_entries():
            self._unheard["entries"] += self._most_pending - scenario.max_entries  # the same, at this limit
        self._allow_repeats(life)

    def _allow_repeats(self, life):
        for entry in life.unrecorded:
            entry.spare_fates += 1
        self._spare_unnamed += life.unrecorded_unnamed
        life.unrecorded, life.unrecorded_unnamed = set(), 0

    def _expose(self, entries, kind):
        for entry in entries:
            entry.exposed_to = kind

    # What the journal tells

    def read_step(self, events):
        self._size_up(events)
        for event in events:
            getattr(self, f"_on_{event.kind}")(self._life(event.life), event)
        for life in self._living():
            self._allow_for_disk(life)
            others_consume = any(other.has_consumed for other in self._living() if other is not life)
            life.may_have_handed_over |= others_consume and not life.has_consumed
            self._check_max_entries(life)

    def _size_up(self, events):
        begun = [event for event in events if event.kind == "begin"]
        pushes = [event for event in begun if event.op in _PUSHES]
        self._pushed_bytes = sum(sum(event.sizes) for event in pushes)
        if self._scenario.max_entries:
            left = sum(max(_most_fates(it) - len(it.fates), 0) for it in self._entries.values())
            self._most_pending = left + sum(len(event.numbers) for event in pushes)
        self._overlapping = any(event.threaded for event in begun)
        self._only_requeuing = [event.op for event in begun] == ["list_dead", "requeue"]
        for life in self._living():
            if life.failing:
                life.failed_at = self._room.step
                self._room.note_errors()

    def _allow_for_disk(self, life):
        if life.failed_at == self._room.step or self._room.is_volume_full:
            self._allow_repeats(life)  # what left could not be recorded

    def _on_weight(self, life, event):
        pass

    def _on_disk(self, life, event):
        life.failing, life.failed_at = bool(event.failure), self._room.step
        life.cannot_write = event.failure in ("no space", "read-only", "bad fsync")
        life.could_not_read |= event.failure in ("bad reads", "flaky")
        self._counts["failing disks"] += life.failing
        self._room.note_errors()

    def _on_signal(self, life, event):
        if life.signal != "SIGKILL":
            life.signal, life.was_busy, life.stopping = event.name, event.busy, True

    def _on_begin(self, life, call):
        life.calls[call.call] = call
        if call.op in _PUSHES:
            for number, size in zip(call.numbers, call.sizes, strict=True):
                self._entries[number] = Entry(number, size, life.lineage, in_order=not self._overlapping)
        elif call.op in ("sync", "flush"):
            call.covers = set(life.undurable), set(life.unrecorded), life.unrecorded_unnamed
        elif call.op in ("pop", "lease"):
            life.has_consumed = True
        elif call.op == "close":
            life.stopping = True
        elif call.op in _MOVES:
            for entry in self._known(call.numbers):
                entry.may_be_dead, entry.in_order = True, False
                life.unrecorded.add(entry)  # a kill may leave it in both places
                if call.op == "requeue":
                    entry.requeues += 1
                    entry.buried_by = None
                    life.touched.add(entry)

    def _on_end(self, life, call):
        begun = life.calls.pop(call.call)
        if call.error:
            self._check_error(life, call)
        if call.op in _PUSHES:
            self._end_push(life, call)
        elif call.op in ("ack", "release", "fail", "dead_letter"):
            self._end_settling(life, call)
        elif call.op == "close" or (call.op == "open" and call.error):
            self._end_close(life, call)
        elif call.error:
            return
        elif call.op in ("sync", "flush"):
            life.undurable -= begun.covers[0]
            if call.op == "sync" or not self._was_troubled_lately(life):  # `flush` answers only for entries
                life.unrecorded -= begun.covers[1]
                life.unrecorded_unnamed = max(life.unrecorded_unnamed - begun.covers[2], 0)
            if not self._overlapping:
                life.synced_at = self._room.step - (not self._is_last_call(life))
        elif call.op == "pop":
            durable = self._write_through and not self._was_troubled_lately(life)
            self._consume(life, self._known(call.got), durable=durable)
        elif call.op in ("lease", "list_dead", "audit_dead"):
            self._end_looking(life, call)
        elif call.op == "requeue":
            self._counts["entries requeued"] += call.count
        elif call.op == "open":
            self._counts["opens"] += 1

    def _is_last_call(self, life):
        """Whether nothing can have been evicted in this step after the call that just ended."""
        return not self._pushed_bytes and len(self._living()) == 1

    def _check_error(self, life, call):
        self._counts[call.error] += 1
        what = f"{call.op} in life {life.number} raised {call.error}: {call.message}"
        if call.error == "BufferClosed" and life.signal:
            return  # SIGTERM closed it under another thread
        may_be_full = call.error == "BufferFull" and call.op in _PUSHES and not self._scenario.may_drop
        may_fail = call.error == "StoreError" and call.op not in ("offer", "pop", "lease", "close")
        if not (may_be_full or may_fail):
            self._report("unexpected-error", what)
        elif (
            call.op == "sync"
            and "only in memory" in call.message
            and life.touched
            and self._room.crowded_at >= life.began_at
        ):
            return  # a lease may still hold entries whose segment was evicted
        elif not (self._was_troubled_lately(life) or (may_be_full and self._may_be_at_max_entries())):
            self._report("refused-with-room", what)

    def _end_push(self, life, call):
        ids = [None] * call.accepted if call.error else [it for it in call.ids if it]
        entries = self._known(call.numbers)
        if self._write_through and life.cannot_write and call.op != "offer" and not call.error:
            self._report(
                "returned-undurable", f"{call.op} returned in life {life.number}, which cannot write"
            )
        for entry, id in zip(entries, ids, strict=False):
            entry.accepted = True
            life.pushed.append(entry)
            self._check_id(entry, id)
            # Where `push` would raise, `offer` keeps the entry in memory.
            kept = call.error or (call.op == "offer" and self._was_troubled_lately(life))
            if kept or not self._write_through:
                life.undurable.add(entry)
        for entry in entries[len(ids) :]:
            entry.accepted = None if call.error == "BufferClosed" else False
            life.offers_refused += not call.error
            if call.error == "StoreError":  # taken back, which is a settling like another
                life.unrecorded.add(entry)
                entry.spare_fates += self._overlapping  # a consumer may have had it already
        self._counts["entries accepted"] += len(ids)
        self._counts["entries refused"] += len(entries) - len(ids)

    def _end_settling(self, life, call):
        entries = self._known(call.numbers)
        if call.error and (call.may_expire or call.error != "StoreError"):
            life.consumed = None  # nothing says whether it took effect
            self._cut_short(life, call)
            life.unrecorded.update(entries)
        elif not call.error and call.count != len(entries):
            if call.count or not (call.may_expire or life.signal):
                self._report("lease-broken", f"{call.op} applied to {call.count} of {len(entries)} entries")
        elif call.op == "ack":
            self._consume(life, entries, durable=self._write_through and not call.error)
        elif call.op == "dead_letter":
            self._counts["entries dead-lettered"] += len(entries)
            for entry in entries:
                entry.buried_by = life

    def _consume(self, life, entries, *, durable):
        self._counts["entries consumed" if self._last_in_audit is None else "entries left pending"] += len(
            entries
        )
        if life.consumed is not None:
            life.consumed += len(entries)
        for entry in entries:
            self._check_pending(entry)
            entry.fates.append(f"consumed by {life.number}")
            if not durable:
                life.unrecorded.add(entry)

    def _end_looking(self, life, call):
        for number, id in call.seen:
            for entry in self._known([number]):
                self._check_id(entry, id)
                if call.op == "lease":
                    life.touched.add(entry)
                    self._check_pending(entry)
                    self._check_order(entry)
                elif not entry.may_be_dead:
                    self._report("wrongly-dead", f"entry {number} is a dead letter, but nobody gave up on it")
                elif call.op == "audit_dead":
                    entry.fates.append("dead")
                    self._counts["entries left dead"] += 1

    def _end_close(self, life, call):
        if not call.error:
            if call.dropped != life.dropped or life.consumed not in (None, call.consumed):
                told, seen = (call.dropped, call.consumed), (life.dropped, life.consumed)
                self._report(
                    "stats-differ", f"life {life.number} says {told} dropped and consumed, not {seen}"
                )
            if life.offers_refused:
                self._report("offer-miscounted", f"{life.offers_refused} refused offers were not counted")
        self._allow_for_disk(life)
        self._expose(life.undurable, "lost-at-close")
        self._end(life)

    def _end(self, life):
        life.ended = True
        self._room.note_end(life.number)

    def _on_drop(self, life, drop):
        life.dropped += drop.entries
        self._counts[f"dropped: {drop.reason}" + " (dead letters)" * drop.dead] += drop.entries
        if drop.reason in ("refused", "closed"):
            life.offers_refused -= drop.entries
            return
        named = [self._by_id[id] for id in drop.ids if id in self._by_id]
        named_bytes = sum(entry.size for entry in named)
        for entry in named:
            entry.fates.append(f"dropped by {life.number} as {drop.reason}")
        life.unrecorded.update(named)
        life.unrecorded_unnamed += drop.entries - len(named)
        self._unnamed.update(entries=drop.entries - len(named), bytes=drop.bytes - named_bytes)
        if drop.reason != "discarded":
            self._check_drop(life, drop)
        if drop.reason in _FOR_ROOM:
            self._room.check_eviction(drop, named_bytes)

    # Checks

    def _check_drop(self, life, drop):
        room = self._room
        what = f"life {life.number} dropped {drop.entries} {'dead letters' if drop.dead else 'entries'}"
        what += f" as {drop.reason}, with {room.survey.used} bytes stored and {room.survey.free} free"
        if drop.reason == "disk_full":
            # Its holder may count an eviction long after, and its adopter, without ids, at any time.
            had_cause = room.crowded_at >= (life.began_at if len(drop.ids) == drop.entries else 0)
        elif drop.reason == "spill_failed":
            had_cause = self._was_troubled_lately(life)
        elif drop.reason == "max_entries":
            had_cause = self._may_be_at_max_entries()
        else:
            self._report(f"dropped-as-{drop.reason}", what)  # nothing here damages or ages an entry
            return
        if not had_cause:
            self._report("dropped-with-room", what)
        if not (self._scenario.may_drop or drop.dead or (life.stopping and life.failing)):
            self._report("accepted-then-dropped", f"{what}, under {self._scenario.when_full!r}")
        if self._only_requeuing and life.synced_at == room.step - 1 and not life.stopping:
            self._report("requeue-destroyed", what)

    def _check_max_entries(self, life):
        # The oldest entries cannot be dropped one by one without being read.
        if self._scenario.max_entries and not (life.may_have_handed_over or life.could_not_read):
            # What it has leased may be dead, or be more than the limit can drop.
            held = sum(not entry.fates and entry not in life.touched for entry in life.pushed)
            if held - self._unnamed["entries"] > self._scenario.max_entries:
                self._report("over-max-entries", f"life {life.number} holds {held} entries")

    def _check_id(self, entry, id):
        if id is None or self._by_id.get(id) is entry:
            return
        if id in self._by_id:
            self._report("id-reused", f"entries {self._by_id[id].number} and {entry.number} are both {id}")
        elif entry.id and not entry.requeues:
            self._report("id-changed", f"entry {entry.number} was {entry.id} and is {id}")
        elif entry.id:
            entry.requeues -= 1
        entry.id, self._by_id[id] = id, entry

    def _check_pending(self, entry):
        life, entry.buried_by = entry.buried_by, None
        # It stays pending if its dead letter could not be written.
        if life and not entry.spare_fates and max(self._room.crowded_at, life.failed_at) < life.began_at:
            self._report("dead-came-back", f"entry {entry.number} was a dead letter and is pending")

    def _check_order(self, entry):
        if self._last_in_audit is not None and entry.in_order and not entry.spare_fates and not entry.fates:
            last = self._last_in_audit.get(entry.lineage, 0)
            if entry.number < last:
                self._report("out-of-order", f"entry {entry.number} came after {last}, of the same process")
            self._last_in_audit[entry.lineage] = entry.number

    def balance(self):
        """After the audit, when every entry that is anywhere has a fate."""
        entries = self._entries.values()
        for entry in entries:
            if len(entry.fates) > _most_fates(entry):
                kind = "falsely-dropped" if any("dropped" in fate for fate in entry.fates) else "repeated"
                kind = "refused-but-kept" if entry.accepted is False else kind
                self._report(kind, f"entry {entry.number} was {', and '.join(entry.fates)}")
        missing = [entry for entry in entries if entry.accepted and not entry.fates]
        self._counts["entries in a signal's window"] += sum(entry.may_be_lost for entry in missing)
        self._check_missing([entry for entry in missing if not entry.may_be_lost])
        unfated = sum(max(_most_fates(entry) - len(entry.fates), 0) for entry in entries)
        if self._unnamed["entries"] > unfated + self._spare_unnamed:
            message = f"{self._unnamed['entries']} were counted without ids, but at most {unfated} are gone"
            self._report("falsely-dropped", message)

    def _check_missing(self, missing):
        """Drops without ids have to cover them, in number and in bytes."""
        sizes = sorted((entry.size for entry in missing), reverse=True)[self._unheard["entries"] :]
        too_many = len(sizes) > self._unnamed["entries"] and not self._unheard["bytes"]
        if too_many or sum(sizes) > self._unnamed["bytes"] + self._unheard["bytes"]:
            # With unnamed drops among them, the kind is a guess: the commonest that names a cause.
            kinds = Counter(entry.exposed_to for entry in missing)
            kind = max(kinds, key=lambda kind: (kind != "lost", kinds[kind]))
            examples = [entry.number for entry in missing if entry.exposed_to == kind][:5]
            message = f"{len(missing)} accepted entries are gone, such as {examples}"
            self._report(kind, f"{message}; {self._unnamed['entries']} were counted without ids")

    # Helpers

    def _life(self, number):
        if number not in self._lives:
            self._lives[number] = Life(number, self._lineages.get(number, number), self._room.step)
        return self._lives[number]

    def _living(self):
        return [life for life in self._lives.values() if not life.ended]

    def _known(self, numbers):
        if any(number not in self._entries for number in numbers):
            self._report("wrong-bytes", "a consumer got a payload that nobody pushed")
        return [self._entries[number] for number in numbers if number in self._entries]

    def _was_troubled_lately(self, life):
        return self._room.was_crowded_lately or life.failed_at >= self._room.interval_at

    def _may_be_at_max_entries(self):
        return bool(self._scenario.max_entries) and self._most_pending > self._scenario.max_entries


def _most_fates(entry):
    return (entry.accepted is not False) + entry.spare_fates
