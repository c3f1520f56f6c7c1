"""The SDK's spans, log records and metrics as OTLP requests.

The requests equal those of the SDK's newest encoders. Those build each message apart and copy it into its
parent, at every level; these add an empty message where it belongs and fill it there.

An item that cannot be encoded is left out whole and reported to `refuse`. An item is what its public
properties say, so what a subclass or a wrapper hides stays hidden. Nothing is logged, or kept between calls.
"""

from spillq.otel._encoding.groups import Refuse
from spillq.otel._encoding.logs import encode_logs
from spillq.otel._encoding.metrics import encode_metrics
from spillq.otel._encoding.spans import encode_spans

__all__ = ["Refuse", "encode_logs", "encode_metrics", "encode_spans"]
