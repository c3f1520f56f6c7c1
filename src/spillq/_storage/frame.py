"""The envelope of every stored value: checksum, version, compression and encryption."""

import struct
from compression import zstd
from enum import IntEnum

import lz4.block
from xxhash import xxh3_64_intdigest

from spillq._errors import EncryptionKeyError, StoreError
from spillq._storage.cipher import Cipher
from spillq._storage.protocol import Bytes, SegmentKey

FRAME_VERSION = 1

_PREFIX = struct.Struct(">QBBQ")  # checksum, version, flags, size of the plain body
_CHECKSUM_BYTES = 8
_ZSTD, _ENCRYPTED, _LZ4 = 1, 2, 4
_LZ4_MOST_GAIN = 255
_WORTH_COMPRESSING = 256  # bytes
_SAMPLE = 2048
_WORTH_KEEPING = 0.9  # compressed size over plain size

PREFIX_BYTES = _PREFIX.size


class DamagedValue(Exception):
    """A stored value is not what was written."""


class Effort(IntEnum):
    """How hard to compress. The values are the frame's flags."""

    NONE = 0
    QUICK = _LZ4  # twice as fast as zstd, there and back, for nearly twice the bytes
    NORMAL = _ZSTD


def context_of(key: SegmentKey, header: bytes) -> bytes:
    """What a value's checksum is bound to, so that a value in the wrong place counts as damaged."""
    return key.run.encode() + (b"d" if key.dead else b"q") + header


def finish_frame(
    frame: bytearray, context: bytes, effort: Effort = Effort.NONE, cipher: Cipher | None = None
) -> Bytes:
    """Finish a frame whose body follows PREFIX_BYTES of padding. The padding saves copying a large body."""
    body: Bytes = memoryview(frame)[PREFIX_BYTES:]
    size, flags = len(body), 0
    if effort and size >= _WORTH_COMPRESSING and _looks_compressible(body):
        compressed = zstd.compress(body, 1) if effort == _ZSTD else lz4.block.compress(body, store_size=False)
        if len(compressed) < size * _WORTH_KEEPING:
            body, flags = compressed, effort.value
    if cipher:
        body, flags = cipher.encrypt(body, context), flags | _ENCRYPTED
    if flags:
        frame = bytearray(PREFIX_BYTES) + body
    _PREFIX.pack_into(frame, 0, 0, FRAME_VERSION, flags, size)
    frame[:_CHECKSUM_BYTES] = _checksum(frame, context)
    return frame


def _looks_compressible(body: Bytes) -> bool:
    """Try a few samples of a large body first, so that data that is already compressed costs little."""
    if len(body) < 64 * _SAMPLE:
        return True
    step = len(body) // 8
    sample = b"".join(body[start : start + _SAMPLE] for start in range(step // 2, len(body), step))
    # Text is known without a call that gives up the GIL, which beside a busy thread takes 5 ms to get back.
    return len(set(sample[::16])) < 160 or len(lz4.block.compress(sample)) < len(sample) * 0.97


def frame_bytes(body: bytes, context: bytes, cipher: Cipher | None = None) -> bytes:
    return bytes(finish_frame(bytearray(PREFIX_BYTES) + body, context, Effort.NORMAL, cipher))


def is_intact(frame: Bytes, context: bytes) -> bool:
    return len(frame) >= PREFIX_BYTES and frame[:_CHECKSUM_BYTES] == _checksum(frame, context)


def is_compressed(frame: Bytes) -> bool:
    return bool(_PREFIX.unpack_from(frame)[2] & (_ZSTD | _LZ4))


def unframe(frame: Bytes, context: bytes, cipher: Cipher | None = None, *, limit: int | None = None) -> Bytes:
    """Return a frame's plain body, or at least its first `limit` bytes."""
    if not is_intact(frame, context):
        raise DamagedValue("its checksum does not match")
    _, version, flags, size = _PREFIX.unpack_from(frame)
    if version > FRAME_VERSION:
        raise StoreError(f"stored data has the newer format {version}; upgrade spillq to read it")
    if flags & _ENCRYPTED and not cipher:
        raise EncryptionKeyError("stored data is encrypted: set encryption_key_file to its key")
    if cipher and not flags & _ENCRYPTED:  # anyone can compute a checksum
        raise DamagedValue("it is not encrypted, though its run is")
    body: Bytes = memoryview(frame)[PREFIX_BYTES:]
    wanted = size if limit is None else min(size, limit)
    try:
        if cipher:
            body = cipher.decrypt(memoryview(body), context)
        if flags & _ZSTD:
            body = zstd.ZstdDecompressor().decompress(body, wanted)
        elif flags & _LZ4:
            body = lz4.block.decompress(body, uncompressed_size=min(size, len(body) * _LZ4_MOST_GAIN))
    except MemoryError:
        raise
    except Exception as error:
        raise DamagedValue(f"it cannot be unpacked ({type(error).__name__})") from error
    if len(body) < wanted:
        raise DamagedValue("it is shorter than it says")
    return body


def _checksum(frame: Bytes, context: bytes) -> bytes:
    covered = memoryview(frame)[_CHECKSUM_BYTES:]
    return xxh3_64_intdigest(covered, seed=xxh3_64_intdigest(context)).to_bytes(_CHECKSUM_BYTES)
