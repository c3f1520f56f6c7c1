"""Losses wait on the server until some host has told the receiver."""

from spillq import Forwarder, Unavailable
from spillq.testing import ScriptedSender
from tests.delivery.test_lost import hear, lose, lost


def test_another_host_tells_a_producer_s_losses_once(server, host):
    producer = host(server.url, max_entries=10)
    lose(producer, 3)
    producer.sync()
    assert hear(host(server.url)) == [lost(3)]
    producer.close()
    assert hear(host(server.url)) == []


def test_restarts_in_an_outage_add_up(server, host):
    dropped = 0
    for _ in range(3):
        buffer = host(server.url, max_entries=10)
        with buffer, Forwarder(buffer, ScriptedSender(then=Unavailable())):
            lose(buffer, 3)
        dropped += buffer.stats().dropped_entries
    assert hear(host(server.url)) == [lost(dropped)]


def test_a_lost_reply_counts_nothing_twice(server, host, lose_reply):
    with host(server.url, max_entries=10) as producer:
        lose_reply("tally")
        lose(producer, 3)
        producer.sync()
    assert hear(host(server.url)) == [lost(3)]
