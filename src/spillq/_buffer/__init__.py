"""The buffer. Code outside this package uses only these names, and those of `spillq._buffer.aio`."""

from spillq._buffer.api.admin import overview_of, purge_pushed_by, push_many_or_keep_in_memory
from spillq._buffer.api.arguments import Part, ids_of, lifetime, packed_note, status_of
from spillq._buffer.api.buffer import RetryBuffer
from spillq._buffer.api.consumer import Consumer
from spillq._buffer.api.dead_letters import DeadLetters
from spillq._buffer.api.lease import Lease, LeaseBase
from spillq._buffer.operations.partitions import Found, Wanted
from spillq._buffer.operations.taking import RETRY_READ
from spillq._buffer.state import Cause, Departure, LeaseState, Outcome, Steps
from spillq._buffer.state.scans import Scan
