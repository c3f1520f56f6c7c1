"""The buffer and the forwarder for asyncio programs. docs/delivery.md has the manual."""

from spillq._buffer.api.async_buffer import AsyncRetryBuffer
from spillq._buffer.api.async_dead_letters import AsyncDeadLetters
from spillq.aio._forwarder import AsyncForwarder
from spillq.aio._lease import AsyncBatch, AsyncLease

__all__ = ["AsyncBatch", "AsyncDeadLetters", "AsyncForwarder", "AsyncLease", "AsyncRetryBuffer"]
