"""The random walk: which step comes next."""

from tests.simulation.faults import FAILURES
from tests.simulation.scenario import KIB

_ORDERS = ("oldest_first", "memory_first")


class Walk:
    def __init__(self, world, scenario, rng):
        self._world, self._scenario, self._rng = world, scenario, rng
        self._hazards = set(scenario.hazards) - (set() if world.volume.is_real else {"neighbour"})
        self._next_number = 1

    def run(self):
        choices = [  # a step, its weight, and the hazard that it needs
            (self._work, 30, None),
            (self._work_together, 8, None),
            (self._flood, 7, None),
            (self._pass_time, 8, None),
            (self._start, 12, None),
            (self._close, 3, None),
            (self._close_all, 1, None),
            (self._work_in_threads, 8, "threads"),
            (self._requeue, 4, "dead letters"),
            (self._kill, 6, "kills"),
            (self._terminate, 4, "sigterm"),
            (self._fork, 4, "forks"),
            (self._toggle_errors, 5, "errors"),
            (self._move_neighbour, 7, "neighbour"),
        ]
        steps, weights, _ = zip(*(it for it in choices if it[2] in (None, *self._hazards)), strict=True)
        length = self._rng.randint(15, 40)
        burst_at = self._rng.randrange(length) if "bursts" in self._hazards else None
        for index in range(length):
            if index == burst_at:
                self._restart_often()
            elif self._world.processes:
                self._rng.choices(steps, weights)[0](self._rng.choice(self._world.processes))
            else:
                self._start()
        while self._world.processes:
            ends = [it for it in (self._close_all, self._close, self._kill, self._terminate) if it in steps]
            self._rng.choice(ends)(self._world.processes[0])
        self._audit()

    def _audit(self):
        """On a healthy disk, a fresh process takes all that is left. The next must find none of it."""
        world = self._world
        if world.volume.is_real:
            world.move_neighbour(None)
        world.books.begin_audit()
        for last in ([], [["list_dead", "audit_dead"]]):
            auditor = world.start()
            if auditor in world.processes:
                world.pass_time(60)  # ends every delay
                world.run({auditor: ["in_turn", ["drain"], *last, ["close"]]})
        world.books.balance()

    # Commands

    def _pushing(self, sizes):
        rng, first = self._rng, self._next_number
        self._next_number += len(sizes)
        attrs = rng.choice([None, None, {"tenant": "eu"}])
        op = rng.choice(["push", "offer", "push_many", "push_many"])
        if op == "push_many" or (len(sizes) > 25 and self._scenario.sync_interval == 0):  # for speed
            return ["push_many", first, sizes, attrs]
        return ["push", op, first, sizes, attrs]

    def _some_pushes(self):
        rng = self._rng
        kinds = rng.choice([[15], [15, 300], [300, 2000, 6000], [15, 2000, 20_000]])
        return self._pushing(rng.choices(kinds, k=rng.choice([1, 1, 3, 10, 25])))

    def _any_command(self, process):
        rng = self._rng
        consuming = 0.15 if "outage" in self._hazards else 0.5
        if rng.random() < 0.15:
            return [rng.choice(["sync", "flush"])]
        if not process.consumes or rng.random() > consuming:
            return self._some_pushes()
        ways = ["ack", "ack", "ack", "release", "discard"]
        ways += ["fail", "dead_letter", "dead_letter"] if "dead letters" in self._hazards else []
        count, order, way = rng.choice([1, 5, 20, 80]), rng.choice(_ORDERS), rng.choice(ways)
        return rng.choice(
            [
                ["pop", count, order],
                ["lease", count, order, None, way],
                ["lease", count, order, None, way],
                ["lease", count, order, rng.choice([None, 2]), None],
                ["settle", way, rng.random() < 0.5],
            ]
        )

    def _some_commands(self, process):
        return ["in_turn", *(self._any_command(process) for _ in range(self._rng.randint(1, 3)))]

    # Steps

    def _work(self, process):
        self._world.run({process: self._some_commands(process)})

    def _work_together(self, _):
        self._world.run({process: self._some_commands(process) for process in self._world.processes})

    def _work_in_threads(self, process):
        self._world.run({process: ["in_threads", *(self._some_commands(process) for _ in range(3))]})

    def _flood(self, _):
        """Push a good share of the disk limit, in steps small enough for the oracle to see the room go."""
        rng, world = self._rng, self._world
        pushers = rng.sample(world.processes, rng.randint(1, len(world.processes)))
        rounds = int(rng.uniform(0.2, 0.9) * self._scenario.max_disk_bytes / (160 * KIB * len(pushers)))
        for _ in range(rounds + 1):
            sizes = rng.choices([4000, 12_000, 14_000], k=16)
            world.run({it: self._pushing(sizes) for it in pushers if it in world.processes})

    def _pass_time(self, _):
        self._world.pass_time()

    def _requeue(self, process):
        burying = ["lease", self._rng.choice([1, 10, 40]), "oldest_first", None, "dead_letter"]
        # After a sync, whatever is dropped next is the requeue's doing.
        self._world.run({process: ["in_turn", *([burying] if process.consumes else []), ["sync"]]})
        if process in self._world.processes:
            self._world.run({process: ["requeue", self._rng.choice([3, 1000])]})

    def _has_place(self):
        return len(self._world.processes) < self._scenario.most_processes

    def _start(self, _=None):
        if self._has_place():
            trapped = "kills" in self._hazards and self._rng.random() < 0.15
            process = self._world.start(*([self._trap("SIGKILL")] if trapped else []))
            process.consumes = self._rng.random() < 0.7

    def _fork(self, parent):
        consumes = self._rng.random() < 0.7
        if len(self._world.processes) <= self._scenario.most_processes and (
            child := self._world.fork(parent)
        ):
            child.consumes = consumes

    def _close(self, process):
        self._world.run({process: ["close"]})

    def _close_all(self, _):
        self._world.run({process: ["close"] for process in self._world.processes})

    def _trap(self, name):
        return ["signal_at_step", name, self._rng.randint(1, self._rng.choice([4, 12, 40]))]

    def _kill(self, process):
        # A kill shows the most where something could not be written.
        self._signal(next((it for it in self._world.processes if it.failing), process), "SIGKILL")

    def _terminate(self, process):
        self._signal(process, "SIGTERM")

    def _signal(self, process, name):
        world, work = self._world, self._some_commands(process)
        when = self._rng.choice(["at rest", "after a call", "in a step", "in a step"])
        if when == "at rest":
            world.send_signal(world.processes if self._rng.random() < 0.2 else [process], name)
        elif when == "after a call":
            world.run({process: ["in_turn", work, ["signal_now", name]]})
        else:  # the trap stays set, so it may spring in any later step
            world.run({process: ["in_turn", self._trap(name), work]})

    def _toggle_errors(self, process):
        rng, world = self._rng, self._world
        failure = None if process.failing else rng.choice(list(FAILURES))
        struck = world.processes if rng.random() < 0.5 else [process]
        for it in struck:
            it.failing = bool(failure)
            it.has_failed |= it.failing
        world.run({it: ["break_disk", failure, rng.randrange(1000)] for it in struck})

    def _move_neighbour(self, _):
        if self._rng.random() < 0.5:
            self._world.pass_time()  # with all drops counted, the oracle can judge those that follow
        self._world.move_neighbour(self._rng.choice([0, 0, 0, 20 * KIB, 300 * KIB, None, None]))

    def _restart_often(self):
        """Dozens of tiny runs, as from a cron job: each a new process, or all in one."""
        world, in_one = self._world, self._rng.random() < 0.6
        if self._rng.random() < 0.7:
            self._close_all(None)  # or a consumer may take each run as it ends
        world.counts["bursts"] += 1
        world.growth.begin_burst()
        process, began = None, world.room.step
        for _ in range(self._rng.randint(30, 70)):
            push = self._pushing([self._rng.choice([15, 300])])
            if in_one and process in world.processes:
                world.reopen(process, push, ["weigh"])
            elif (process := self._start_tiny_run()) in world.processes:
                world.run({process: push if in_one else ["in_turn", push, ["close"]]})
        if process in world.processes:
            self._close(process)
        world.growth.end_burst(world.room.survey, had_room=world.room.crowded_at <= began)

    def _start_tiny_run(self):
        """Some are killed early on, which is when small runs are merged."""
        trapped = "kills" in self._hazards and self._rng.random() < 0.15
        return self._world.start(*([self._trap("SIGKILL")] if trapped else []))
