"""The decoders, fed mutated input both with and without a checksum to match."""

import random
import struct
from collections import Counter

import msgspec
import pytest

from spillq._errors import StoreError
from spillq._format.blocks import decode_block, encode_block
from spillq._format.chunk import Chunk, Meta, RetryState, Run
from spillq._format.marks import MarkMap, Settled, decode_marks, encode_marks
from spillq._records import Totals
from spillq._storage import frame
from spillq._storage.cipher import Cipher
from spillq._storage.frame import DamagedValue, Effort, context_of, frame_bytes, unframe
from spillq._storage.lmdb.marksfile import pack_record, read_marks
from spillq._storage.lmdb.names import Label, parse_label
from spillq._storage.protocol import Block, Marks, SegmentKey, Summary
from tests.durability.harness import ROUNDS, SEED

pytestmark = pytest.mark.timeout(120 + 3 * ROUNDS)

CASES = 200 * ROUNDS
RUN, KEY = Run(1, "abc"), SegmentKey("abc", False, 5)
ODD = [None, True, -1, 0, 1 << 63, (1 << 64) - 1, float("nan"), float("inf"), 1e308, "x", b"x", [], [[]], {}]


@pytest.fixture
def rng(request):
    return random.Random(f"{request.node.name} {SEED}")


@pytest.fixture(params=["plain", "encrypted"])
def cipher(request):
    return Cipher(bytes(32)) if request.param == "encrypted" else None


def mutate(rng, original):
    data = bytearray(original)
    while data == original:
        for _ in range(rng.choice([1, 1, 2, 6])):
            at = int(len(data) * rng.random() ** 2)  # the structure is mostly at the start
            byte = data[at : at + 1] or b"\0"
            length, replacement = rng.choice(
                [
                    (1, bytes([byte[0] ^ 1 << rng.randrange(8)])),
                    (1, bytes([rng.choice(b"\x00\x7f\x90\x91\xa1\xc0\xc1\xc6\xcb\xcf\xdb\xdd\xdf\xff")])),
                    (rng.randrange(9), rng.randbytes(rng.randrange(9))),
                    (4, b"\xff" * 4),
                    (0, b"\x91" * 3000),
                    (len(data), b""),
                ]
            )
            data[at : at + length] = replacement
    return bytes(data)


def twist(rng, value):
    """Replace, add or remove one part of a decoded msgpack value."""
    if not isinstance(value, list) or not value or rng.random() < 0.1:
        return rng.choice(ODD)
    at = rng.randrange(len(value))
    middle = rng.choice([[twist(rng, value[at])]] * 6 + [[], [value[at]] * 2])
    return [*value[:at], *middle, *value[at + 1 :]]


def with_checksum(data, context):
    return frame._checksum(data, context) + data[8:]


def sample_block(rng, cipher):
    chunks, start = [], 5
    for _ in range(rng.randint(1, 3)):
        payloads = [rng.randbytes(rng.randrange(8)) * rng.choice([1, 40]) for _ in range(rng.randint(1, 4))]
        metas = [rng.choice([None, Meta(True), Meta(False, 3, b"\x80", b"key")]) for _ in payloads]
        chunks.append(Chunk(RUN, start, payloads, metas, [10.0] * len(payloads)))
        start = chunks[-1].end + rng.randrange(2)
    header, data = encode_block(KEY, chunks, 1.8e9, rng.choice(list(Effort)), cipher)
    return Block(header, bytes(data))


def test_a_changed_block_never_decodes(rng, cipher):
    for _ in range(CASES):
        header, data = sample_block(rng, cipher)
        block = Block(header, mutate(rng, data)) if rng.random() < 0.8 else Block(mutate(rng, header), data)
        with pytest.raises(DamagedValue):
            decode_block(KEY, RUN, block, cipher, with_payloads=rng.random() < 0.8)


def test_a_block_with_a_valid_checksum_is_consistent_or_refused(rng, cipher):
    outcomes = Counter()
    for _ in range(CASES):
        header, data = sample_block(rng, cipher)
        body = bytes(unframe(data, context_of(KEY, header), cipher))
        layer = rng.choice(["frame", "header", "body", "index"])
        if layer == "header":
            header = mutate(rng, header)
        elif layer == "body":
            body = mutate(rng, body)
        elif layer == "index":
            end = 4 + int.from_bytes(body[:4])
            index = msgspec.msgpack.encode(twist(rng, msgspec.msgpack.decode(body[4:end])))
            body = len(index).to_bytes(4) + index + body[end:]
        context = context_of(KEY, header)
        data = (
            with_checksum(mutate(rng, data), context)
            if layer == "frame"
            else frame_bytes(body, context, cipher)
        )
        whole = rng.random() < 0.8
        try:
            chunks = decode_block(KEY, RUN, Block(header, data), cipher, with_payloads=whole)
        except DamagedValue:
            outcomes["refused"] += 1
        except StoreError as error:
            assert layer == "frame" and ("newer format" in str(error) or "encrypted" in str(error))
        else:
            outcomes["decoded"] += 1
            summary = Summary.unpack(header)
            seqs = [seq for chunk in chunks for seq in range(chunk.start, chunk.end)]
            assert seqs == sorted(set(seqs)) and summary.first <= seqs[0] <= seqs[-1] < summary.end
            assert all(len(chunk) == len(chunk.times) == len(chunk.metas) for chunk in chunks)
            assert not whole or sum((chunk.totals for chunk in chunks), Totals()) == summary.totals
    assert outcomes["refused"] and outcomes["decoded"]


def test_marks_with_a_valid_checksum_are_ordered_or_refused(rng, cipher):
    marks = MarkMap()
    for mark in (5, 9, Settled.YES), (9, 10, RetryState(2, "é busy", 130.0, b"\x01")), (12, 14, Settled.YES):
        marks.ranges.set(*mark)
    marks.scattered.add(2040, 0b1000100010001)
    data, context = encode_marks(KEY, marks, 100.0, 1.8e9, cipher), context_of(KEY, b"marks 5")
    decoded = decode_marks(KEY, data, 100.0, 1.8e9, cipher)
    assert list(decoded.ranges) == list(marks.ranges)
    assert [start for start, _ in decoded.scattered.spans()] == [2040, 2044, 2048, 2052]
    body, outcomes = bytes(unframe(data, context, cipher)), Counter()
    for _ in range(CASES):
        with pytest.raises(DamagedValue):
            decode_marks(KEY, mutate(rng, data), 100.0, 1.8e9, cipher)
        twisted = msgspec.msgpack.encode(twist(rng, msgspec.msgpack.decode(body)))
        forged = frame_bytes(rng.choice([mutate(rng, body), twisted]), context, cipher)
        try:
            found = list(decode_marks(KEY, forged, 100.0, 1.8e9, cipher).ranges)
        except DamagedValue:
            outcomes["refused"] += 1
        else:
            outcomes["decoded"] += 1
            edges = [edge for start, end, _ in found for edge in (start, end)]
            assert edges == sorted(edges)
            assert all(mark is Settled.YES or 0 <= mark.not_before < float("inf") for *_, mark in found)
    assert outcomes["refused"] and outcomes["decoded"]


def test_a_label_yields_marks_that_were_written_or_none(rng, tmp_path):
    written = [Marks(Totals(n, n, n), bytes([n]) * 100 * n) for n in range(1, 4)]
    content, seen = b"".join(pack_record(KEY, marks) for marks in written), set()
    with open(tmp_path / "label", "wb", buffering=0) as file:

        def read(data):
            file.seek(0)
            file.truncate(file.write(data))
            return read_marks(file.name, KEY)

        for _ in range(CASES):
            seen.add(read(mutate(rng, content)))
        assert seen == {None, *written}
        for size in range(30):
            forged = frame_bytes(bytes(size), context_of(KEY, b"label 5"))
            expected = written[-1] if size < 24 else Marks(Totals(), bytes(size - 24))
            assert read(content + struct.pack(">I", len(forged)) + forged) == expected


def test_a_changed_label_name_is_no_label(rng):
    label = Label(KEY, Summary(5, 90, Totals(80, 85, 4000), 3, -20, 1_800_000_000_000), 8192, sealed=True)
    name = str(label)
    assert parse_label(name, KEY.run) == label
    for _ in range(CASES):
        at = rng.randrange(len(name))
        edited = name[:at] + rng.choice(["", *"0123456789_-dq"]) + name[at + rng.randrange(2) :]
        for changed in (edited, mutate(rng, name.encode()).decode(errors="surrogateescape")):
            assert changed == name or parse_label(changed, KEY.run) is None
