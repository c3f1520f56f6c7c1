"""All that a buffer knows, and the transitions that change it. `state.py` has the invariants."""

from spillq._buffer.state.disk_tier import SegmentState
from spillq._buffer.state.jobs import Job, NoRoom, Steps, Task, TooLarge, Wait, WriteReason
from spillq._buffer.state.leases import LeaseState
from spillq._buffer.state.ledger import Departure, Outcome
from spillq._buffer.state.log import Log
from spillq._buffer.state.moves import Cause
from spillq._buffer.state.state import State
