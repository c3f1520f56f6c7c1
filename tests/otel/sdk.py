"""The SDK's names that have moved between the versions that we support."""

from importlib import import_module
from importlib.util import find_spec

HAS_STABLE_LOGS = bool(find_spec("opentelemetry.sdk.logs"))
LOGS = "logs" if HAS_STABLE_LOGS else "_logs"

LoggerProvider = import_module(f"opentelemetry.sdk.{LOGS}").LoggerProvider
BatchLogRecordProcessor = import_module(f"opentelemetry.sdk.{LOGS}.export").BatchLogRecordProcessor
SimpleLogRecordProcessor = import_module(f"opentelemetry.sdk.{LOGS}.export").SimpleLogRecordProcessor

# The older SDKs have their own handler for the standard library's records, which a variable turns on.
LOGGING_VARIABLES = {} if HAS_STABLE_LOGS else {"OTEL_PYTHON_LOGGING_AUTO_INSTRUMENTATION_ENABLED": "true"}


def for_this_sdk(code):
    """A program that was written for the newest."""
    return code.replace("opentelemetry.sdk.logs", f"opentelemetry.sdk.{LOGS}")
