import pytest

from spillq import RetryBuffer
from tests.cli.support import records, spillq
from tests.redis.server import MISSING, PROGRAM, RedisServer
from tests.support import drain

pytestmark = pytest.mark.skipif(not PROGRAM, reason=MISSING)


@pytest.fixture
def server(tmp_path):
    started = RedisServer(tmp_path, password="hunter2")
    yield started
    started.kill()


def test_a_config_names_the_store_and_inspect_and_dead_take_its_url(server, tmp_path):
    config = tmp_path / "spillq.toml"
    config.write_text(f'[buffer]\nstore = "{server.url}"\nname = "logs"\n')
    with RetryBuffer.from_config(config) as buffer:
        ids = buffer.push_many([b"a", b"b", b"c", b"d"]).ids
        buffer.lease(3).dead_letter("bad")
        buffer.flush()

        (lane,) = records("inspect", server.url, "--json")[0]["lanes"]
        assert (lane["name"], lane["entries"], lane["dead_entries"]) == ("logs", 1, 3)
        assert [letter["id"] for letter in records("dead", "list", server.url, "--json")] == ids[:3]
        printed = [repr(buffer), repr(buffer.settings), spillq("config", config).output]
        printed += [
            spillq(*command).output
            for command in (
                ("inspect", server.url),
                ("inspect", server.url, "--json"),
                ("dead", "list", server.url, "-n", 1),
                ("dead", "purge", server.url, ids[0]),
                ("dead", "requeue", server.url),
            )
        ]
        printed.append(spillq("dump", server.url, code=2).output)
    with RetryBuffer.from_config(config) as buffer:
        assert sorted(drain(buffer)) == [b"b", b"c", b"d"] and not len(buffer.dead_letters)
    assert "hunter2" not in "".join(printed)


def test_forward_leaves_its_backlog_on_the_server_for_replay(server, receiver, tmp_path):
    (tmp_path / "input").write_bytes(b"a\nb\n")
    receiver.status_for = lambda body: 503
    result = spillq(
        "forward", tmp_path / "input", "--url", receiver.url, "-d", server.url, "--wait", 0, code=4
    )
    assert "2 entries" in result.stdout and "hunter2" not in result.output
    receiver.status_for = lambda body: 200
    spillq("replay", server.url, "--url", receiver.url)
    assert receiver.lines == [b"a", b"b"]


def test_a_server_that_refuses_or_is_down_gives_a_message_with_no_password(server):
    assert "hunter3" not in spillq("inspect", server.url.replace("hunter2", "hunter3"), code=1).output
    server.kill()
    for command in (["inspect"], ["dead", "list"], ["dead", "purge"]):
        result = spillq(*command, server.url, code=1)
        assert str(server.port) in result.stderr and "hunter2" not in result.output


def test_forward_leaves_another_urls_backlog_on_the_server(server, receiver, tmp_path):
    def forward(path, content, code):
        (tmp_path / "input").write_bytes(content)
        options = "--url", receiver.url + path, "-d", server.url, "--wait", 5 * (not code)
        spillq("forward", tmp_path / "input", *options, code=code)

    receiver.status_for = lambda body: 503
    forward("a", b"for a", 4)
    receiver.status_for = lambda body: 200
    forward("b", b"for b", 0)
    assert receiver.lines == [b"for b"]
    forward("a", b"", 0)
    assert receiver.lines == [b"for b", b"for a"]
