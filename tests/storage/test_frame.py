import random

import pytest

from spillq._storage.frame import PREFIX_BYTES, Effort, finish_frame, unframe

# Written by format 1. The stored fixture has only plain and zstd frames.
LZ4_FRAME = "cb52a560664b37d5010400000000000002bc7f7370696c6c71200700ffff9f50696c6c7120"


def test_a_format_1_lz4_frame_opens():
    assert unframe(bytes.fromhex(LZ4_FRAME), b"context") == b"spillq " * 100


@pytest.mark.parametrize("effort", list(Effort))
@pytest.mark.parametrize("size", [0, 300, 1 << 20])
@pytest.mark.parametrize("compressible", [True, False])
def test_a_body_comes_back_and_shrinks_only_if_it_can(effort, size, compressible):
    body = bytes(size) if compressible else random.Random(1).randbytes(size)
    frame = finish_frame(bytearray(PREFIX_BYTES) + body, b"context", effort)
    assert unframe(frame, b"context") == body
    assert (len(frame) < size) == bool(compressible and effort and size)
