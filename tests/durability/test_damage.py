"""Damage costs only what was damaged, and what merely looks like damage costs nothing."""

import errno
import os
import random
import shutil

import pytest

from spillq import RetryBuffer, StoreError
from spillq._storage.lmdb import datafile, segment
from spillq._storage.protocol import Block
from tests.durability.faults import DAMAGE, PAGE, Fault, damage, flip
from tests.durability.harness import (
    LONG,
    SMALL,
    data_files,
    fill,
    in_child,
    label_of,
    numbers,
    payload,
    recover,
    snapshot,
    span_of,
)
from tests.support import allocated_bytes, assert_balanced, drain, eventually, noise

ACKED, COUNT = 10, 350
PENDING = list(range(ACKED, COUNT))


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    directory = tmp_path_factory.mktemp("healthy")
    with RetryBuffer(directory, **SMALL) as buffer:
        fill(buffer, range(COUNT))
        buffer.flush()
        buffer.lease(ACKED).ack()
    assert len(data_files(directory)) >= 3
    return directory


@pytest.fixture
def store(healthy, tmp_path):
    return shutil.copytree(healthy, tmp_path / "buffer")


def assert_costs_at_most(directory, span):
    live, _, stats = recover(directory)
    missing = set(PENDING) - set(live)
    assert live == sorted(set(PENDING) - missing)
    assert missing <= set(span)
    assert stats.dropped["corrupt"].entries == stats.dropped_entries == len(missing)
    assert stats.dropped["corrupt"].bytes == sum(len(payload(number)) for number in missing)
    return missing


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_segment_costs_at_most_itself(store, kind):
    path = data_files(store)[1]
    span = span_of(path)
    damage(path, kind)
    in_child(assert_costs_at_most, store, span)
    with RetryBuffer(store) as buffer:
        assert buffer.stats().recovered == 0
        fill(buffer, [1])
    assert recover(store)[0] == [1]


@pytest.mark.parametrize("kind", DAMAGE)
def test_damaged_marks_cause_repeats_and_no_loss(store, kind):
    damage(label_of(data_files(store)[0]), kind)
    live, _, stats = recover(store)
    assert live in (PENDING, list(range(COUNT)))
    assert not stats.dropped_entries
    live, _, stats = recover(store)
    assert (live, stats.dropped_entries) == ([], 0)


def test_one_flipped_bit_costs_one_block_and_the_file_is_set_aside(store, caplog):
    path = data_files(store)[1]
    span, content = span_of(path), path.read_bytes()
    offset = next(at for n in span if n % 3 and (at := content.find(payload(n)[8:40])) > 0)
    flip(path, offset)
    assert 0 < len(assert_costs_at_most(store, span)) < len(span) / 2
    (kept,) = (store / "default" / "damaged").iterdir()
    assert kept.stat().st_size == len(content)
    eventually(lambda: "corrupt" in caplog.text)


def test_no_bit_of_the_file_header_can_do_more_than_cost_the_segment(tmp_path):
    with RetryBuffer(tmp_path / "healthy") as buffer:
        for number in range(3):
            fill(buffer, [number])
            buffer.flush()
    stride = 1 if LONG else 37

    def check_all():
        for position in range(0, 2 * 152 * 8, stride):
            page, offset = divmod(position // 8, 152)
            store = shutil.copytree(tmp_path / "healthy", tmp_path / "copy")
            flip(data_files(store)[0], page * PAGE + offset, position % 8)
            with RetryBuffer(store) as buffer:
                found = numbers(drain(buffer))
                assert len(found) + buffer.stats().dropped["corrupt"].entries == 3, (page, offset)
            shutil.rmtree(store)

    in_child(check_all)


def test_a_file_that_ends_inside_its_last_block(tmp_path):
    with RetryBuffer(tmp_path) as buffer:
        for number in range(8):  # the tree comes to reuse freed pages, so the value's are the last
            buffer.push(noise(number, 20_000))
            buffer.flush()
    damage(data_files(tmp_path)[0], "cut by a page")

    def check():
        assert recover(tmp_path)[2].dropped["corrupt"].entries == 8

    in_child(check)


def test_a_healthy_file_is_never_taken_for_damaged(tmp_path):
    path, size, rng = str(tmp_path / "segment.mdb"), 0, random.Random(1)
    for number in range(1, 2001):
        block = Block(number.to_bytes(8) + bytes(56), bytes(rng.choice([30, 900, 1900, 2100, 9000])))
        size = datafile.write_blocks(path, [block], size=size, durable=False).st_size
        assert [header for header, _ in datafile.read_blocks(path, number - 1)] == [block.header]
    datafile.check(path)


def test_a_segment_under_another_name_yields_nothing_twice(store):
    first, second, *_ = data_files(store)
    shutil.copyfile(first, second)
    span = span_of(second)
    assert assert_costs_at_most(store, span) == set(span)


def test_a_label_with_a_damaged_name_is_rebuilt(store):
    label = label_of(data_files(store)[1])
    fields = label.name.split("_")
    fields[2] = "1"
    label.rename(label.with_name("_".join(fields)))
    assert not assert_costs_at_most(store, ())
    assert not list((store / "default").iterdir())


def test_an_older_twin_of_a_label_is_ignored(tmp_path):
    with RetryBuffer(tmp_path) as buffer:
        fill(buffer, range(9))
        buffer.flush()
        older = label_of(data_files(tmp_path)[0])
        fill(buffer, range(9, 12))
    older.touch()
    assert recover(tmp_path)[0] == list(range(12))
    assert recover(tmp_path)[2].recovered == 0


def test_a_segment_that_has_lost_its_label_too_is_reported(store, caplog):
    path = data_files(store)[1]
    span = span_of(path)
    label_of(path).unlink()
    damage(path, "garbage")
    assert recover(store)[0] == [number for number in PENDING if number not in span]
    assert "cannot be counted" in caplog.text


@pytest.mark.parametrize("kind", ["cut to half", "garbage", "missing"])
def test_damage_while_the_buffer_is_open(tmp_path, kind):
    def work():
        with RetryBuffer(tmp_path, **SMALL) as buffer:
            fill(buffer, range(20))
            buffer.flush()
            os.utime(path := data_files(tmp_path)[0], (0, 0))  # file times are coarse
            damage(path, kind)
            fill(buffer, range(20, 30))
            buffer.flush()
            assert numbers(drain(buffer)) == list(range(20, 30))
            assert assert_balanced(buffer).dropped["corrupt"].entries == 20

    in_child(work)


STRAYS = {
    "file": lambda path: path.write_bytes(b"stray" * 100),
    "directory": os.mkdir,
    "pipe": os.mkfifo,
    "looping link": lambda path: os.symlink(path.name, path),
}


@pytest.mark.parametrize("kind", STRAYS)
def test_stray_files_cost_nothing_and_foreign_ones_are_left_alone(store, kind):
    lane, path = store / "default", data_files(store)[1]
    run = path.parent
    (run / "report.json").unlink(missing_ok=True)
    foreign = [store / "lost+found", lane / ".DS_Store", run / "notes", run / os.fsdecode(b"\xff.mdb")]
    lookalikes = [lane / "v2-000009-abc", lane / "damaged", run / "report.json", run / "consumer"]
    lookalikes += [path.with_suffix(".tmp"), path.with_suffix(".gone"), run / f"q{9999:016}.mdb"]
    for stray in foreign + lookalikes:
        STRAYS[kind](stray)
    with RetryBuffer(store, disk_limit_scope="directory") as buffer:
        fill(buffer, [COUNT])
        assert not buffer.flush()
    live, _, stats = recover(store)
    assert (live, stats.dropped_entries) == ([*PENDING, COUNT], 0)
    assert all(map(os.path.lexists, foreign))


def test_what_is_set_aside_gives_way_to_live_entries(store):
    for path in data_files(store):
        damage(path, "garbage")
    with RetryBuffer(store, max_memory_bytes="64KiB", max_disk_bytes="1MiB") as buffer:
        assert drain(buffer) == []
        buffer.flush()
        assert list((store / "default" / "damaged").iterdir())
        for number in range(400):
            buffer.push(noise(number, 4000))
            assert number % 20 or allocated_bytes(store) <= 1 << 20
        assert not list((store / "default" / "damaged").iterdir())


@pytest.mark.parametrize("code", [errno.EIO, errno.EMFILE, errno.EACCES, errno.ENOMEM])
def test_a_passing_read_error_deletes_nothing(store, monkeypatch, caplog, code):
    with RetryBuffer(store) as buffer:
        fault = Fault(monkeypatch, (datafile, "verify"), code=code)
        assert not buffer.lease()
        assert os.strerror(code) in buffer.stats().store_error
        eventually(lambda: "tried again" in caplog.text)
        assert "damaged" not in caplog.text
        fault.on = False
        assert numbers(buffer.lease(1).payloads) == PENDING[:1]
        assert buffer.stats().store_error is None
    assert not assert_costs_at_most(store, ())


def test_a_run_that_cannot_be_read_at_open_is_taken_over_later(store, monkeypatch, caplog, clock):
    fault = Fault(monkeypatch, (segment, "read_marks"))
    with RetryBuffer(store, clock=clock) as buffer:
        assert buffer.pop() is None
        assert "left as it is" in caplog.text
        fault.on = False
        eventually(lambda: clock.advance(1) or len(buffer))
        assert numbers(drain(buffer)) == PENDING


def test_one_unreadable_file_does_not_hold_up_the_rest(store, monkeypatch, clock):
    bad, real = data_files(store)[0], datafile.verify
    span = span_of(bad)

    def verify(path, **options):
        if path == str(bad):
            raise OSError(errno.EIO, "Input/output error")
        return real(path, **options)

    monkeypatch.setattr(datafile, "verify", verify)
    with RetryBuffer(store, clock=clock) as buffer:
        found = eventually(lambda: clock.advance(4) or drain(buffer))
        assert numbers(found) == list(range(span.stop, COUNT))
    monkeypatch.undo()
    assert recover(store)[0] == list(range(ACKED, span.stop))


def test_a_newer_format_is_reported_and_left_untouched(store, caplog):
    run = data_files(store)[0].parent
    newer = run.rename(run.with_name("v3" + run.name[2:]))
    before = snapshot(newer)
    with RetryBuffer(store, max_memory_bytes="64KiB", max_disk_bytes="1MiB") as buffer:
        assert len(buffer) == 0
        buffer.push_many([noise(number, 4000) for number in range(400)])
    assert "newer format" in caplog.text
    assert snapshot(newer) == before


@pytest.mark.parametrize("where", ["file", "file/below", "loop"])
def test_an_unusable_directory_is_a_clear_error(tmp_path, where):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(StoreError, match=f"cannot use {tmp_path / where}"):
        RetryBuffer(tmp_path / where)


def test_everything_is_private(healthy):
    assert {path.stat().st_mode & 0o777 for path in healthy.rglob("*")} == {0o700, 0o600}
