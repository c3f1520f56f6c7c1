import os
import time

import pytest

from spillq import ConfigError, DropReason, RetryBuffer
from spillq._inspect import inspect, summarize_lane
from spillq._storage.lmdb.store import LmdbStore
from spillq.testing import FakeClock
from tests.cli.support import snapshot
from tests.support import allocated_bytes, eventually, noise


def test_a_closed_store_shows_its_lanes_and_stays_as_it_was(tmp_path):
    with RetryBuffer(tmp_path, name="logs", clock=FakeClock(time.time() - 3600)) as buffer:
        buffer.push_many([noise(n, 1000) for n in range(1000)], events=2)
        buffer.lease(10).ack()
        buffer.lease(3).dead_letter("bad")
    RetryBuffer(tmp_path, name="empty").close()
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/todo.txt").touch()
    before = snapshot(tmp_path)

    inspection = inspect(tmp_path)

    assert snapshot(tmp_path) == before
    assert [lane.name for lane in inspection.lanes] == ["empty", "logs"]
    lane = inspection.lane("logs")
    assert (lane.entries, lane.events, lane.bytes, lane.stranded_entries) == (987, 1974, 987_000, 987)
    assert (lane.dead_entries, lane.dead_bytes, lane.owners, lane.limit) == (3, 3000, [], "max_disk_bytes")
    assert lane.disk_bytes == pytest.approx(allocated_bytes(tmp_path), rel=0.1)
    assert 3600 <= lane.oldest_age < 3720
    assert [lane.name for lane in inspect(tmp_path / "logs").lanes] == ["logs"]


def test_a_live_owner_is_named_with_its_drops_and_headroom(open_buffer):
    buffer = open_buffer(max_entries=10)
    buffer.push_many([b"x"] * 25)
    buffer.sync()
    lane = eventually(lambda: (it := inspect(buffer.settings.directory).lane()).dropped_entries and it)
    assert lane.owners == [f"{os.getpid()}@{os.uname().nodename}"]
    assert (lane.entries, lane.stranded_entries, lane.limit) == (10, 0, "max_entries")
    assert lane.dropped[DropReason.MAX_ENTRIES].entries == 15
    assert lane.headroom_seconds == 0


def test_the_share_of_free_space_is_named_when_it_binds(tmp_path):
    with RetryBuffer(tmp_path, max_disk_bytes="100000TiB") as buffer:
        buffer.push(b"x")
    assert inspect(tmp_path).lane().limit == "max_disk_fraction"


def test_counts_need_no_key(tmp_path):
    with RetryBuffer(tmp_path / "data", encryption_key_file=tmp_path / "key") as buffer:
        buffer.push_many([b"secret"] * 5)
    lane = inspect(tmp_path / "data").lane()
    assert (lane.entries, lane.encrypted) == (5, True)


def test_unreadable_files_are_listed_and_a_torn_report_does_no_harm(tmp_path):
    for _ in range(2):
        with RetryBuffer(tmp_path) as buffer:
            buffer.push(b"x")
    min(tmp_path.rglob("*.mdb")).write_bytes(b"garbage")
    with RetryBuffer(tmp_path) as buffer:
        assert len(list(buffer.entries())) == 1
    (tmp_path / "default/v99-000001-ab").mkdir()
    for report in tmp_path.rglob("report.json"):
        report.write_bytes(b'{"at": 1')
    lane = inspect(tmp_path).lane()
    assert (lane.entries, len(lane.unreadable_files)) == (1, 2)


def test_a_lane_is_the_sum_of_its_runs(open_buffer):
    first, second = open_buffer(), open_buffer()
    for buffer, count in ((first, 2), (second, 5)):
        buffer.push_many([b"x"] * count)
        buffer.sync()
    store = LmdbStore(first.settings.directory)
    assert summarize_lane(store, "default").entries == 7
    assert [run.entries for run in summarize_lane(store, "default").runs] == [2, 5]


def test_a_missing_directory_or_lane_is_an_error_and_is_not_created(tmp_path):
    with pytest.raises(ConfigError, match="not a directory"):
        inspect(tmp_path / "absent")
    with pytest.raises(ConfigError, match="no lane 'x'"):
        inspect(tmp_path, "x")
    assert not os.listdir(tmp_path)
