"""The idempotency keys of the newest pending entries."""

from collections import OrderedDict
from collections.abc import Callable, Container

from spillq._format.chunk import Chunk, Position, Run

_LONGEST_KEPT = 40  # longer keys are kept as digests, so that the index's size has a bound


def handle_of(key: bytes) -> bytes:
    if len(key) <= _LONGEST_KEPT:
        return key
    import hashlib  # it loads OpenSSL, which most programs can do without

    return b"\xff" + hashlib.blake2b(key, digest_size=20).digest()  # UTF-8 has no 0xff, so no key equals it


class KeyIndex:
    """An item may outlive its entry, when a segment is dropped unread; a match is checked before use."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.positions: OrderedDict[bytes, Position] = OrderedDict()  # oldest first

    def add(self, handle: bytes, position: Position) -> None:
        """Index a key that is not indexed."""
        self.positions[handle] = position
        if len(self.positions) > self.limit:
            self.positions.popitem(last=False)

    def add_older(self, handle: bytes, position: Position) -> None:
        if len(self.positions) < self.limit and handle not in self.positions:
            self.positions[handle] = position
            self.positions.move_to_end(handle, last=False)

    def forget_oldest_while(self, is_gone: Callable[[Position], bool]) -> None:
        while self.positions and is_gone(next(iter(self.positions.values()))):
            self.positions.popitem(last=False)

    def forget_runs(self, runs: Container[Run]) -> None:
        for handle in [handle for handle, (run, _) in self.positions.items() if run in runs]:
            del self.positions[handle]

    def free(self, chunk: Chunk) -> None:
        for seq, key in chunk.keyed():
            handle = handle_of(key)
            if self.positions.get(handle) == (chunk.run, seq):
                del self.positions[handle]
