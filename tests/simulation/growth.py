"""The oracle for what restarts must not use up: descriptors, threads, files and memory."""

from tests.simulation.scenario import KIB

_MOST_DESCRIPTORS = 10  # "about 8"
_MOST_DESCRIPTORS_UNSHARED = 68  # runs that were taken over while links failed: two for each of 32
_MOST_THREADS = 3
_MOST_TINY_RUNS = 48  # "a few dozen"
_TINY = 64 * KIB
_FILES_IN_A_RUN = 6  # a segment, its label, and notes for onlookers
_BLOCKS_OF_NOISE = 1000  # of Python's allocator: caches fill, and some runs wait to be merged


class Growth:
    def __init__(self, report):
        self._report = report
        self._weights = []

    def check_open(self, process):
        most = _MOST_DESCRIPTORS_UNSHARED if process.has_failed else _MOST_DESCRIPTORS
        if (count := process.descriptors()) > most:
            self._report("descriptors-grew", f"life {process.life} holds {count} descriptors")
        if (count := process.threads()) > _MOST_THREADS:
            self._report("threads-grew", f"life {process.life} has {count} threads of its own")

    def check_closed(self, process):
        if count := process.descriptors():
            self._report("descriptors-leaked", f"life {process.life} holds {count} after its close")

    def read_step(self, events):
        self._weights += [event.blocks for event in events if event.kind == "weight"]

    def begin_burst(self):
        self._weights = []

    def end_burst(self, survey, *, had_room):
        if not had_room:
            return  # merging needs space
        if (tiny := sum(size < _TINY for size in survey.runs)) > _MOST_TINY_RUNS:
            self._report("files-grew", f"the lane has {tiny} tiny run directories")
        if survey.files > _FILES_IN_A_RUN * (_MOST_TINY_RUNS + survey.used // _TINY):
            self._report("files-grew", f"the lane has {survey.files} files for {survey.used} bytes")
        # Use rises and falls with each merge, so compare the best of the end with the worst of the start.
        if third := len(self._weights) // 3:
            growth = min(self._weights[-third:]) - max(self._weights[:third])
            if growth > _BLOCKS_OF_NOISE:
                self._report("memory-grew", f"{len(self._weights)} restarts cost {growth} more objects")
