from datetime import timedelta
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spillq import ConfigError, RetryBuffer
from spillq._platform import machine
from spillq._settings import parse_memory, redact, show_setting
from spillq._units import GIB, MIB, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("64MiB", 64 * MIB),
        ("64Mi", 64 * MIB),
        ("64 MB", 64_000_000),
        ("64mb", 64_000_000),
        ("64\u00a0MiB", 64 * MIB),
        ("1.5GiB", 3 * GIB // 2),
        ("4.35MB", 4_350_000),
        ("1_000_000", 1_000_000),
        (1e6, 1_000_000),
    ],
)
def test_sizes_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("500ms", 0.5), ("30s", 30), ("7d", 604_800), ("1h30m", 5400), (2, 2), (timedelta(minutes=1), 60)],
)
def test_durations_read_as_people_write_them(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("max_disk_bytes", "1,5GiB", "comma"),
        ("max_disk_bytes", "64M", "MB or MiB"),
        ("max_disk_bytes", "64 monkeys", "not a unit"),
        ("max_disk_bytes", "1.5", "unit missing"),
        ("max_disk_bytes", "5%", "a size such as"),
        ("max_disk_bytes", True, "a size such as"),
        ("max_disk_bytes", 1000, "at least 1MiB"),
        ("max_memory_bytes", "150%", "100%"),
        ("max_memory_bytes", "0%", "above zero"),
        ("max_age", "1M", "minutes or months"),
        ("max_age", "1d1M", "minutes or months"),
        ("max_age", -1, "zero or more"),
        ("sync_interval", float("nan"), "finite"),
        ("flush_ratio", 50, "between 0 and 1"),
    ],
)
def test_a_bad_or_ambiguous_value_is_refused_with_its_cause(name, value, cause):
    with pytest.raises(ConfigError, match=f"{name} cannot be .*{cause}"):
        RetryBuffer.in_memory(**{name: value})


@given(st.integers(0, 1 << 50), st.floats(0, 1e9))
def test_a_shown_setting_reads_back_equal(size, seconds):
    assert parse_size(show_setting("max_disk_bytes", size)) == size
    assert parse_duration(show_setting("max_age", seconds)) == seconds


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        (None, {}, 10_000),
        ("0::/", {"memory.max": "2000\n"}, 2000),
        ("0::/", {"memory.max": "max\n"}, 10_000),
        ("0::/", {"memory.max": "50000\n"}, 10_000),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "3000"}, 3000),
        ("3:cpu:/x\n2:memory:/docker/x", {"memory/memory.limit_in_bytes": "4000"}, 4000),
    ],
)
def test_a_share_is_of_the_machine_or_the_container_whichever_is_less(
    tmp_path, monkeypatch, groups, files, limit
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=10_000))
    assert parse_memory("5%") == limit // 20


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@host:1/0",
        "redis://me:a@b/hunter2#@host",
        "redis://me:hunter2?hunter2@host",
        "redis://host?password=hunter2",
        "redis://host?password=a@hunter2",
        "me:hunter2@host",
    ],
)
def test_redacting_hides_a_password_wherever_it_is(url):
    assert "hunter2" not in redact(url)
