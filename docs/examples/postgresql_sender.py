"""A sender for PostgreSQL, with psycopg. Payloads are anything that JSON can hold.

    create table events (id text primary key, body jsonb not null);

    Forwarder(buffer, postgresql_sender("host=db.example.com dbname=app"))

The entry's id is the primary key, so a batch that is repeated after a lost reply adds no rows.
"""

from collections.abc import Callable

import psycopg
from psycopg.types.json import Jsonb

from spillq import Batch

INSERT = "insert into events (id, body) values (%s, %s) on conflict (id) do nothing"


def postgresql_sender(conninfo: str, timeout: int = 10) -> Callable[[Batch], None]:
    limits = {
        "connect_timeout": timeout,
        "options": f"-c statement_timeout={timeout}s",
        "tcp_user_timeout": timeout * 1000,
    }
    connection: psycopg.Connection | None = None

    def send(batch: Batch) -> None:
        nonlocal connection
        if connection is None or connection.closed:  # as it is after it broke
            connection = psycopg.connect(conninfo, autocommit=True, **limits)
        with connection.transaction(), connection.cursor() as cursor:
            cursor.executemany(INSERT, [(entry.id, Jsonb(entry.payload)) for entry in batch.entries])

    return send
