"""The SDK's modules for logs, which lost their underscore in 1.46."""

try:
    from opentelemetry.sdk import logs
    from opentelemetry.sdk.logs import export as log_export
except ImportError:
    from opentelemetry.sdk import _logs as logs  # type: ignore[no-redef]
    from opentelemetry.sdk._logs import export as log_export  # type: ignore[no-redef]

__all__ = ["log_export", "logs"]
