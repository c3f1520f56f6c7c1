"""Looking into a store from outside, without changing it."""

from spillq._inspect.lanes import inspect, summarize_lane
from spillq._inspect.status import DeliveryStatus, Inspection, LaneStatus, RunStatus
