"""From an exporter's settings to its buffer and forwarder."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from spillq import BufferSettings, Forwarder, RetryBuffer
from spillq._config import arguments_from, resolve
from spillq._delivery.destinations import Destination
from spillq._forwarder_settings import ForwarderOptions, ForwarderSettings
from spillq._home import open_at_home
from spillq._inspect.side_lanes import own_lane
from spillq._settings import checked, rules
from spillq._unheard import show_unheard_warnings
from spillq.otel._directory import directory_name
from spillq.otel._sender import OtlpSender

_FORWARDER_ARGUMENTS = {*ForwarderOptions.__annotations__, "on_dead_letter"}
_CLOSE_TIMEOUT = 9.0  # nearly the stock exporters' 10 s for an answer, and under Docker's 10 s for a stop


def open_forwarder(sender: OtlpSender, settings: Mapping[str, Any], linger: float) -> Forwarder[bytes]:
    show_unheard_warnings()
    storing = {name: value for name, value in settings.items() if name not in _FORWARDER_ARGUMENTS}
    storing = _storing(storing, sender.signal.name)
    given = {name: value for name, value in settings.items() if name in _FORWARDER_ARGUMENTS}
    forwarding = {
        "batch_bytes": sender.most_bytes,
        "linger": linger,
        "close_timeout": _CLOSE_TIMEOUT,
        **arguments_from(None, "forwarder", given),
    }
    if not sender.signal.may_merge:
        forwarding["batch_entries"] = 1
    name = resolve(ForwarderSettings, {"destination": forwarding.get("destination")}).destination

    def forward(buffer: RetryBuffer[bytes]) -> Forwarder[bytes]:
        sender.buffer = buffer
        with ExitStack() as on_failure:
            on_failure.callback(buffer.close)
            forwarder = Forwarder(buffer, sender, **forwarding)
            on_failure.pop_all()
        return forwarder

    def on_disk(options: dict[str, Any]) -> Forwarder[bytes]:
        with own_lane(options, Destination.of(sender, name), insists=True) as lane:
            options["name"] = lane
            return forward(RetryBuffer(**options))

    if storing.keys() & {"directory", "store"}:
        return on_disk(storing)
    return open_at_home(
        directory_name(),
        lambda directory: on_disk(storing | {"directory": directory}),
        lambda: forward(RetryBuffer.in_memory(**storing)),
    )


def _storing(arguments: Mapping[str, Any], signal: str) -> dict[str, Any]:
    settings = {"disk_limit_scope": "directory", **arguments_from(None, "buffer", arguments)}
    if "name" in settings:  # a prefix, since signals cannot share a lane
        signal = f"{checked('name', settings['name'], rules(BufferSettings)['name'].parse)}-{signal}"
    return {**settings, "name": signal}
