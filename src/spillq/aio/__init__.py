"""The buffer and the forwarder for asyncio programs. docs/delivery.md has the manual."""

from spillq._buffer.aio import AsyncDeadLetters, AsyncLease, AsyncRetryBuffer
from spillq.aio._forwarder import AsyncBatch, AsyncForwarder

__all__ = ["AsyncBatch", "AsyncDeadLetters", "AsyncForwarder", "AsyncLease", "AsyncRetryBuffer"]
