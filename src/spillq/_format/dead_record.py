"""Why an entry became a dead letter, as it is stored with it."""

import msgspec
from msgspec import Struct


class DeadRecord(Struct, frozen=True, array_like=True):
    id: str
    created_at: float
    attempts: int
    last_error: str | None
    reason: str
    status: int | str | None
    problem: bytes  # packed like a payload; empty for none


pack_dead_record = msgspec.msgpack.Encoder().encode
unpack_dead_record = msgspec.msgpack.Decoder(DeadRecord).decode
