"""Buffers that each break one promise. An oracle that passes one of them is blind to it."""

import os
import signal
from types import SimpleNamespace

from spillq import DropReason, RetryBuffer


class Loses(RetryBuffer):
    def close(self):
        self.pop()
        return super().close()


class Repeats(RetryBuffer):
    def pop_many(self, count, order):
        lease = self.lease(count, order=order)
        lease.release()
        return lease.payloads


class Garbles(RetryBuffer):
    def pop_many(self, count, order):
        return [data[:-1] for data in super().pop_many(count, order)]


class SkipsSync(RetryBuffer):
    def __init__(self, directory, **settings):
        super().__init__(directory, **settings | {"sync_interval": None})

    def sync(self):
        pass


class IgnoresLimit(RetryBuffer):
    def __init__(self, directory, **settings):
        super().__init__(directory, **settings | {"max_disk_bytes": "1GiB", "max_disk_fraction": None})


class DropsEarly(RetryBuffer):
    def __init__(self, directory, **settings):
        super().__init__(directory, **settings | {"max_disk_fraction": 0.1})


class InventsDrops(RetryBuffer):
    def __init__(self, directory, **settings):
        super().__init__(directory, **settings)
        drop = SimpleNamespace(reason=DropReason.DISCARDED, entries=1, bytes=15, lost=(), dead_letters=False)
        settings["on_drop"](drop)


class LeaksDescriptors(RetryBuffer):
    def close(self):
        os.open(os.devnull, os.O_RDONLY)
        return super().close()


class LeaksMemory(RetryBuffer):
    kept = ()

    def close(self):
        LeaksMemory.kept += tuple(object() for _ in range(300))
        return super().close()


class ExitsOnSigterm(RetryBuffer):
    def __init__(self, directory, **settings):
        super().__init__(directory, **settings)
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


# By the kind of violation that each has to cause.
BROKEN = {
    "lost": Loses,
    "repeated": Repeats,
    "wrong-bytes": Garbles,
    "lost-at-kill": SkipsSync,
    "over-disk-limit": IgnoresLimit,
    "dropped-with-room": DropsEarly,
    "falsely-dropped": InventsDrops,
    "descriptors-leaked": LeaksDescriptors,
    "memory-grew": LeaksMemory,
    "wrong-exit": ExitsOnSigterm,
}
