"""Carries out one step, waits until every process is still, and shows the oracle what happened."""

import itertools
import signal
from collections import Counter
from contextlib import ExitStack
from functools import partial

from tests.simulation.actor import NUDGE
from tests.simulation.books import Books
from tests.simulation.growth import Growth
from tests.simulation.journal import Journal
from tests.simulation.processes import Process, are_still, wait_until
from tests.simulation.room import Room
from tests.simulation.volume import Volume


class World(ExitStack):
    def __init__(self, scenario, buffer_class):
        super().__init__()
        self.volume = Volume(scenario.volume_bytes)
        self.callback(self.volume.close)
        self._journal = Journal()
        self.callback(self._journal.close)
        self.callback(self._reap)
        self._open_buffer = partial(buffer_class, self.volume.directory, **scenario.settings)
        self._now = 1000.0
        self._lives = itertools.count(1)
        self._started = []
        self.processes = []  # those whose buffer is open
        self.steps = []
        self.counts = Counter()
        self.violations = {}  # the first message of each kind
        self.room = Room(scenario, self.volume.survey(), self.report, self.counts)
        self.books = Books(scenario, self.room, self.report, self.counts)
        self.growth = Growth(self.report)

    def report(self, kind, message):
        self.violations.setdefault(kind, f"step {len(self.steps)}: {message}")

    def _reap(self):
        for process in self._started:
            process.reap()

    # Steps

    def start(self, *before_opening):
        process = Process.start(self._journal, self._open_buffer, self._started)
        self._add(process, next(self._lives))
        self.run({process: ["in_turn", *before_opening, ["open", process.life]]})
        return process

    def fork(self, parent):
        life = next(self._lives)
        self.steps.append(f"{parent.life}: fork {life}")
        # Time stands still, so that no thread is inside the fake clock's lock at the fork.
        child = parent.fork(0, life)
        if child:
            self._add(child, life)
            self.counts["forks"] += 1
        self._finish([parent, child] if child else [parent])
        return child

    def _add(self, process, life):
        process.life = life
        self._started.append(process)
        self.processes.append(process)

    def reopen(self, process, *then):
        """A restart within one process, where whatever leaks adds up."""
        old, process.life = process.life, next(self._lives)
        self.books.note_restart(old, process.life)
        self.run({process: ["in_turn", ["close"], ["open", process.life], *then]})

    def run(self, commands, seconds=0.002):
        """Give each process its command, all at once."""
        self._now += seconds
        self.steps.append("; ".join(f"{it.life}: {_brief(command)}" for it, command in commands.items()))
        for process, command in commands.items():
            process.send(self._now, command)
        self._finish(list(commands))

    def pass_time(self, seconds=1.05):
        """More than `sync_interval` passes for all, and their threads have time to act on it."""
        self.run({process: ["wait"] for process in self.processes}, seconds)
        self.books.note_interval()
        self.room.note_interval()

    def send_signal(self, processes, name):
        self.steps.append(f"{name} to {[process.life for process in processes]}")
        for process in processes:
            self._journal.note(process.life, "signal", name=name, busy=False)
            process.signal(signal.Signals[name])
        self._finish([])

    def move_neighbour(self, left):
        """It takes all but `left` bytes; with None, it gives all back."""
        self.steps.append(
            "the neighbour leaves" if left is None else f"the neighbour leaves {left} bytes free"
        )
        if left is None:
            self.volume.give_back()
        else:
            self.volume.take_all_but(left)
            self.counts["full volumes"] += not left
        self.room.note_neighbour(self.volume.survey(), took=left is not None)

    # What follows each

    def _finish(self, commanded):
        self._wait_for(commanded, Process.has_answered, "an answer")
        events, signals = [], {}
        while True:
            wait_until(lambda: are_still(self.processes), "the buffers' threads to rest")
            news = self._journal.news()
            if not news:
                break
            events += news
            for event in news:
                if event.kind == "signal" and signals.get(event.life) != "SIGKILL":
                    signals[event.life] = event.name
            doomed = [process for process in self.processes if process.life in signals]
            self._wait_for(doomed, lambda process: process.exit_code() is not None, "death by a signal")
        self._judge(events, signals)

    def _wait_for(self, processes, is_done, what):
        waiting = list(processes)

        def are_done():
            waiting[:] = [process for process in waiting if not is_done(process)]
            if waiting and are_still(self.processes):
                waiting[:] = [process for process in waiting if not is_done(process)]
                self._now += NUDGE * bool(waiting)  # only time can end this wait
                for process in waiting:
                    process.signal(signal.SIGUSR1)
            return not waiting

        wait_until(are_done, what)

    def _judge(self, events, signals):
        self.room.begin_step(events, self.volume.survey(), len(self.processes))
        self.books.read_step(events)
        self.growth.read_step(events)
        for process in list(self.processes):
            code = process.exit_code()
            if code is not None:
                # In a restart, the signal may have come before the new life began.
                lives = self.books.lineage_of(process.life)
                sent = [-signal.Signals[signals[life]] for life in lives if life in signals]
                if code not in sent:
                    self.report("wrong-exit", f"life {process.life} ended with {code}, not one of {sent}")
                for life in lives:
                    self.books.note_death(life)
            elif self.books.has_ended(process.life):
                self.growth.check_closed(process)
                process.signal(signal.SIGKILL)
            else:
                self.growth.check_open(process)
                continue
            self.processes.remove(process)


def _brief(command):
    """A command, with a list of sizes as their count and sum."""
    if not isinstance(command, list):
        return str(command)
    if command and isinstance(command[0], int):
        return f"{len(command)} entries of {sum(command)} bytes"
    return f"{command[0]}({', '.join(map(_brief, command[1:]))})"
