"""From stored requests to ones that the receiver takes: small ones are joined, and large ones split."""

import math
import time
from collections import deque
from collections.abc import Callable

from spillq import Batch, BatchTooLarge
from spillq.otel._signals import Signal

_LEARNED_FOR = 60.0  # seconds, after which a larger request is tried again
_MOST_REMAINDERS = 8


class Splitter:
    def __init__(self, signal: Signal, most_bytes: int, send: Callable[[bytes], None]) -> None:
        self._signal, self._send = signal, send
        self._most_bytes = self._learned_bytes = most_bytes
        self._learned_until = -math.inf
        self._remainders: dict[str, bytes] = {}  # what is left of partly delivered entries, by id

    def send(self, batch: Batch[bytes]) -> list[bytes]:
        """Deliver a batch, and return the items that were too large, each as a request."""
        ids = [entry.id for entry in batch] if self._remainders or len(batch) == 1 else []
        requests = (
            list(map(self._remainders.get, ids, batch.payloads, strict=True)) if ids else batch.payloads
        )
        too_large = []
        if len(requests) > 1:  # if it is too large, the forwarder halves it
            self._send(b"".join(requests))  # protobuf allows that
        else:
            too_large = self._send_in_pieces(ids[0], requests[0])
        for name in ids:
            self._remainders.pop(name, None)
        return too_large

    def _send_in_pieces(self, name: str, request: bytes) -> list[bytes]:
        limit = self._learned_bytes if time.monotonic() < self._learned_until else self._most_bytes
        pieces, too_large = deque([request]), []
        refusal, refused_size, has_sent = None, math.inf, False
        try:
            while pieces:
                piece = pieces[0]
                if len(piece) > limit and len(parts := self._signal.split(piece, limit)) > 1:
                    pieces.popleft()
                    pieces.extendleft(reversed(parts))
                elif len(piece) >= refused_size:
                    too_large.append(pieces.popleft())
                else:
                    try:
                        self._send(piece)
                    except BatchTooLarge as error:
                        refusal, refused_size, limit = error, len(piece), min(limit, len(piece) // 2)
                    else:
                        pieces.popleft()
                        has_sent = True
        except Exception:
            if has_sent:
                self._remember(name, b"".join((*too_large, *pieces)))
            raise
        if refusal and not (has_sent or name in self._remainders):
            raise refusal  # it may take nothing at all, so the request stays whole
        if refusal and has_sent:
            self._learned_bytes, self._learned_until = limit, time.monotonic() + _LEARNED_FOR
        return too_large

    def _remember(self, name: str, remainder: bytes) -> None:
        self._remainders[name] = remainder
        for stale in list(self._remainders)[:-_MOST_REMAINDERS]:  # entries may be dropped while they wait
            self._remainders.pop(stale, None)
