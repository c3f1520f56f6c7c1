"""One file to which all actors append what they do and hear. It outlives a kill, and orders the events."""

import fcntl
import json
import os
import tempfile
from contextlib import suppress
from types import SimpleNamespace

_write = os.write  # actors replace the one in `os`


class Journal:
    def __init__(self):
        self.descriptor, path = tempfile.mkstemp(prefix="spillq-journal-")
        os.unlink(path)
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_APPEND)
        self._read = 0

    def close(self):
        os.close(self.descriptor)

    def note(self, life, kind, **details):
        """A life is one buffer, from its opening to its end."""
        _write(self.descriptor, f"\n{json.dumps({'life': life, 'kind': kind, **details})}\n".encode())

    def news(self):
        """The events since the last call."""
        data = os.pread(self.descriptor, os.fstat(self.descriptor).st_size - self._read, self._read)
        data = data[: data.rfind(b"\n") + 1]
        self._read += len(data)
        events = []
        for line in filter(None, data.split(b"\n")):
            with suppress(ValueError):  # a kill cut it short
                events.append(SimpleNamespace(**json.loads(line)))
        return events
