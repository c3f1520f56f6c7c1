"""Encryption at rest."""

import os
import re
import sys

import pytest

from spillq import ConfigError, EncryptionKeyError, RetryBuffer
from tests.durability.harness import ROOT, Child, data_files, fill, recover, snapshot

CANARY = "canary-7f3a"


def use_every_field(buffer):
    """Each holds the canary once, in a value too small to be compressed."""
    for index, label in enumerate(({}, {"key": CANARY + "key"}, {"attrs": {"tenant": CANARY + "attr"}})):
        buffer.push(CANARY.encode() + b"payload" if not index else b"-", **label)
        buffer.flush()
    buffer.push(b"-")
    lease = buffer.lease()
    first, second, _, fourth = lease.entries
    lease.save_progress(first, CANARY + "progress")
    lease.fail(CANARY + "error", entries=second)
    lease.dead_letter(CANARY + "reason", problem=CANARY + "problem", entries=fourth)
    buffer.flush()


def visible(directory):
    files = snapshot(directory)
    content = b"".join(data for data in files.values() if data) + repr(list(files)).encode()
    return set(re.findall(CANARY.encode() + rb"(payload|key|attr|progress|error|reason|problem)", content))


def test_no_file_shows_a_payload_key_attr_or_note(tmp_path):
    with RetryBuffer(tmp_path / "plain") as buffer:
        use_every_field(buffer)
    assert len(visible(tmp_path / "plain")) == 7
    with RetryBuffer(tmp_path / "secret", encryption_key_file=tmp_path / "key") as buffer:
        use_every_field(buffer)
        assert not visible(tmp_path / "secret")
    assert not visible(tmp_path / "secret")
    with RetryBuffer(tmp_path / "secret", encryption_key_file=tmp_path / "key") as buffer:
        first, second, third = buffer.entries()
        assert (first.progress, second.key) == (CANARY + "progress", CANARY + "key")
        assert third.attrs == {"tenant": CANARY + "attr"}
        assert [letter.reason for letter in buffer.dead_letters] == [CANARY + "reason"]


def test_workers_that_start_together_agree_on_one_private_key(tmp_path):
    key = tmp_path / "keys" / "key"

    def work(number):
        with RetryBuffer(tmp_path / "buffer", encryption_key_file=key) as buffer:
            fill(buffer, [number])

    assert [child.wait() for child in [Child(work, number) for number in range(6)]] == [0] * 6
    assert (key.stat().st_mode & 0o777, os.listdir(key.parent)) == (0o600, ["key"])
    assert sorted(recover(tmp_path / "buffer", encryption_key_file=key)[0]) == list(range(6))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (None, None, "set encryption_key_file"),
        ("absent", None, "is missing"),
        ("other", b"ab" * 32, "wrong key"),
        ("empty", b"", "not a key"),
        ("password", b"hunter2", "not a key"),
        ("buffer", None, "cannot be used"),
    ],
)
def test_a_missing_or_wrong_key_changes_nothing(tmp_path, name, content, message):
    with RetryBuffer(tmp_path / "buffer", encryption_key_file=tmp_path / "key") as buffer:
        fill(buffer, range(5))
    if content is not None:
        (tmp_path / name).write_bytes(content)
    before = snapshot(tmp_path)
    with pytest.raises(EncryptionKeyError, match=message):
        RetryBuffer(tmp_path / "buffer", encryption_key_file=name and tmp_path / name)
    assert snapshot(tmp_path) == before
    assert recover(tmp_path / "buffer", encryption_key_file=tmp_path / "key")[0] == list(range(5))


def test_a_key_can_be_added_at_once_and_changed_when_the_lane_is_empty(tmp_path):
    directory = tmp_path / "buffer"
    for number, key in enumerate((None, tmp_path / "old")):
        with RetryBuffer(directory, encryption_key_file=key) as buffer:
            fill(buffer, [number])
    assert recover(directory, encryption_key_file=tmp_path / "old")[0] == [0, 1]
    assert recover(directory, encryption_key_file=tmp_path / "new")[0] == []


def test_a_live_process_without_the_key_leaves_an_encrypted_run_alone(tmp_path, caplog):
    with RetryBuffer(tmp_path / "buffer") as keyless:
        with RetryBuffer(tmp_path / "buffer", encryption_key_file=tmp_path / "key") as buffer:
            fill(buffer, [1])
        assert keyless.pop() is None
        keyless.flush()
    assert "another key" in caplog.text
    assert recover(tmp_path / "buffer", encryption_key_file=tmp_path / "key")[0] == [1]


def test_plain_blocks_in_an_encrypted_run_are_not_delivered(tmp_path):
    with RetryBuffer(tmp_path / "buffer", encryption_key_file=tmp_path / "key") as buffer:
        key_id = next((tmp_path / "buffer/default").iterdir()).name.rpartition("-")[2]
    with RetryBuffer(tmp_path / "buffer") as buffer:
        fill(buffer, [1])
    run = data_files(tmp_path / "buffer")[0].parent
    run.rename(f"{run}-{key_id}")
    live, _, stats = recover(tmp_path / "buffer", encryption_key_file=tmp_path / "key")
    assert (live, stats.dropped["corrupt"].entries) == ([], 1)


def test_a_missing_extra_is_named_and_no_key_is_made(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.hazmat.primitives.ciphers.aead", None)
    with pytest.raises(ConfigError, match="crypto"):
        RetryBuffer(tmp_path / "buffer", encryption_key_file=tmp_path / "key")
    assert not os.listdir(tmp_path)


def test_the_documented_example(tmp_path, monkeypatch):
    example = re.findall(r"(?s)# Encryption.*?```python(.*?)```", (ROOT / "docs/faults.md").read_text())[0]
    monkeypatch.chdir(tmp_path)
    exec(example, {})
    with RetryBuffer("spool", encryption_key_file="secrets/spillq.key") as buffer:
        assert buffer.pop() == b"card 4242"
