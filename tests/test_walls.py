"""The walls that import-linter cannot see: who may change the state, and who may use a private name."""

import ast
import re
import threading
from collections import defaultdict
from pathlib import Path

import spillq
from spillq import Forwarder
from tests.support import noise

SOURCE = Path(spillq.__file__).parent
STATE = SOURCE / "_buffer" / "state"
TREES = {path: ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
CONTAINER_CHANGES = {
    "append",
    "clear",
    "discard",
    "extend",
    "pop",
    "popleft",
    "remove",
    "setdefault",
    "update",
}
LOCK_FREE = {"epoch", "busy_since"}


def attributes(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]


def is_own(node):
    return ast.unparse(node.value) in ("self", "cls", "super()")


def fields_of(tree):
    return {node.attr for node in attributes(tree) if is_own(node) and isinstance(node.ctx, ast.Store)}


def functions_of(tree):
    return {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}


def writes(tree):
    """Each field of another object that is assigned to, or whose container is changed."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in CONTAINER_CHANGES:
            target = node.value
        elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            target = node if isinstance(node, ast.Attribute) else node.value
        else:
            continue
        if isinstance(target, ast.Attribute) and not is_own(target):
            yield target


def test_only_the_states_own_folder_writes_its_fields():
    fields = set().union(*(fields_of(tree) for path, tree in TREES.items() if path.parent == STATE))
    users = [path for path in TREES if path.parent != STATE and STATE.parent in path.parents]
    found = {ast.unparse(node) for path in users for node in writes(TREES[path]) if node.attr in fields}
    assert len(users) > 30
    assert found == {"chunk.epoch"}  # of a new chunk that a merge is about to write


def test_no_package_uses_the_private_names_of_another():
    defined = defaultdict(set)
    for path, tree in TREES.items():
        defined[path.parent] |= {
            name for name in fields_of(tree) | functions_of(tree) if re.match("_[^_]", name)
        }
    ours = set().union(*defined.values())
    found = {
        f"{path.name}: {ast.unparse(node)}"
        for path, tree in TREES.items()
        for node in attributes(tree)
        if node.attr in ours - defined[path.parent] and not is_own(node)
    }
    assert "_engine" in ours
    assert found == {"logging.py: logging._lock"}  # the standard library's


def test_the_state_changes_only_under_the_lock(open_buffer, monkeypatch):
    with open_buffer() as earlier:
        earlier.push(b"recovered", key="first")
    buffer = open_buffer(max_memory_bytes="64KiB", max_disk_bytes="1MiB", on_drop=lambda drop: None)
    state, lock = buffer._engine.state, buffer._engine.fast_path.lock
    unlocked, threads = set(), set()

    def watched(part, name, value):
        threads.add(threading.current_thread().name)
        if name not in LOCK_FREE and not lock._is_owned() and id(part) in watching:
            unlocked.add(f"{type(part).__name__}.{name}")
        object.__setattr__(part, name, value)

    parts = [state, *vars(state).values(), state.live.disk, state.live.memory, state.dead.disk]
    watching = {id(part) for part in parts}
    for kind in {type(part) for part in parts if type(part).__module__.startswith("spillq._buffer.state")}:
        monkeypatch.setattr(kind, "__setattr__", watched)
    for number in range(300):
        buffer.push(noise(number, 8000), key=str(number))
    buffer.lease(5).fail("busy")
    buffer.lease(5).dead_letter("refused")
    assert buffer.dead_letters.requeue() == 5
    with Forwarder(buffer, lambda batch: None) as forwarder:
        assert forwarder.drain(20)
    buffer.close()
    assert buffer.stats().dropped_entries
    assert "spillq-default" in threads
    assert unlocked == set()
