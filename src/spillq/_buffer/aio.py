"""The interface's asyncio half. It is apart so that `import spillq` does not load asyncio."""

from spillq._buffer.api.async_buffer import AsyncRetryBuffer
from spillq._buffer.api.async_dead_letters import AsyncDeadLetters
from spillq._buffer.api.async_lease import AsyncLease
from spillq._buffer.api.async_waiting import LoopWaker
