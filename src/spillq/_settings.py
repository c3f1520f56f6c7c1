"""The one definition of every setting: its type, default, reader and meaning."""

import os
import re
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_args, get_type_hints

from msgspec import Struct

from spillq._errors import ConfigError
from spillq._platform.machine import memory_limit
from spillq._units import (
    GIB,
    MIB,
    format_duration,
    format_size,
    parse_count,
    parse_duration,
    parse_number,
    parse_size,
    parse_switch,
)

Size = int | str
Duration = float | str | timedelta
PathLike = str | os.PathLike[str]
WhenFull = Literal["drop_oldest", "raise", "block"]
LimitScope = Literal["lane", "directory"]

_DURATIONS = ("_interval", "_timeout", "_age", "linger", "_base", "_max")  # how their names end


class Rule(NamedTuple):
    """How a setting is read (from a value or from text), and what it means."""

    parse: Callable[[object], object]
    meaning: str


def checked[V](name: str, value: object, parse: Callable[[object], V]) -> V:
    """Read one setting or argument, or raise ConfigError naming it."""
    try:
        return parse(value)
    except ValueError as error:
        secret = is_url(value) or parse is parse_store_url
        shown = redact(str(value)) if secret else value
        raise ConfigError(f"{name} cannot be {shown!r}: {error}") from None


def is_url(value: object) -> bool:
    return isinstance(value, str) and "://" in value


def redact(url: str) -> str:
    """A URL without its credentials and query, even if they hold characters that should have been escaped."""
    match = re.fullmatch(r"\s*([\w+.-]+://)([^?]*@)?([^?@]*)(\?[^@]*)?", url)
    if not match:
        return "***"
    scheme, credentials, place, query = match.groups()
    return scheme + ("***@" if credentials else "") + place + ("?***" if query else "")


def optional[V](parse: Callable[[object], V]) -> Callable[[object], V | None]:
    """Also accept None, which files and variables spell `none`."""

    def read(value: object) -> V | None:
        absent = value is None or (isinstance(value, str) and value.strip().lower() == "none")
        return None if absent else parse(value)

    return read


def at_least[N: (int, float)](
    least: N, parse: Callable[[object], N], show: Callable[[N], str] = str
) -> Callable[[object], N]:
    def read(value: object) -> N:
        if (number := parse(value)) < least:
            raise ValueError(f"it must be at least {show(least)}")
        return number

    return read


def above_zero[N: (int, float)](parse: Callable[[object], N]) -> Callable[[object], N]:
    def read(value: object) -> N:
        if not (number := parse(value)):
            raise ValueError("it must be above zero")
        return number

    return read


def one_of(choices: object) -> Callable[[object], object]:
    def read(value: object) -> object:
        if value not in get_args(choices):
            raise ValueError(f"expected one of {', '.join(map(repr, get_args(choices)))}")
        return value

    return read


def _share(value: object) -> float:
    share = parse_number(str(value).strip()[:-1]) / 100 if _is_percentage(value) else parse_number(value)
    if share > 1:
        raise ValueError("it must be between 0 and 1, or 0% and 100%")
    return float(share)


def _is_percentage(value: object) -> bool:
    return isinstance(value, str) and value.rstrip().endswith("%")


def parse_memory(value: object) -> int:
    """A size, or a percentage of the machine's or the container's memory, whichever is less."""
    return int(_share(value) * memory_limit()) if _is_percentage(value) else parse_size(value)


def parse_store_url(value: object) -> str:
    if not isinstance(value, str) or not value.startswith(("redis://", "rediss://", "unix://")):
        raise ValueError("expected a URL that starts with redis://, rediss:// or unix://")
    return value


def store_at(url: str) -> Any:
    return import_module("spillq.redis").RedisStore(url)  # by name, since it is an optional layer above


def parse_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in os.fsdecode(value):
        raise ValueError("expected a path")
    if is_url(value):
        raise ValueError("expected a path; a server's URL goes in `store`")
    # Absolute, so that a later chdir cannot move the buffer.
    return Path(os.path.abspath(os.path.expanduser(os.fsdecode(value))))


def _lane_name(value: object) -> str:
    if not isinstance(value, str) or value in ("", ".", "..") or not value.isprintable():
        raise ValueError("expected a printable name for one sub-directory")
    if "/" in value or "\\" in value or len(value.encode()) > 255:
        raise ValueError("it must name one sub-directory: no slashes, and at most 255 bytes")
    return value


class BufferSettings(Struct, frozen=True, kw_only=True):
    """The settings in force for one buffer. Sizes are bytes and durations are seconds."""

    directory: Annotated[Path | None, Rule(parse_path, "Where the disk tier lives.")] = None
    store: Annotated[str | None, Rule(parse_store_url, "A Redis or Valkey URL, in place of `directory`.")] = (
        None  # an open buffer's settings hold it without its credentials
    )
    name: Annotated[str, Rule(_lane_name, "The lane: one sub-directory for each independent queue.")] = (
        "default"
    )
    max_memory_bytes: Annotated[
        int, Rule(above_zero(parse_memory), "The memory limit: payloads plus a fixed overhead each.")
    ] = 16 * MIB
    max_disk_bytes: Annotated[
        int, Rule(at_least(MIB, parse_size, format_size), "The disk limit, in allocated blocks.")
    ] = GIB
    flush_ratio: Annotated[float, Rule(_share, "The share of the memory limit that one spill moves.")] = 0.5
    max_disk_fraction: Annotated[
        float | None,
        Rule(
            optional(above_zero(_share)), "The lane stops growing at this share of its size plus free space."
        ),
    ] = 0.5
    disk_limit_scope: Annotated[
        LimitScope,
        Rule(one_of(LimitScope), "Whether the disk limit covers this lane, or every lane in the directory."),
    ] = "lane"
    sync_interval: Annotated[
        float | None,
        Rule(optional(parse_duration), "What a kill may lose. 0 writes through; none writes only to spill."),
    ] = 1.0
    max_entries: Annotated[
        int | None, Rule(optional(above_zero(parse_count)), "The most pending entries in one process.")
    ] = None
    max_age: Annotated[
        float | None, Rule(optional(above_zero(parse_duration)), "The age at which entries are dropped.")
    ] = None
    max_attempts: Annotated[
        int | None,
        Rule(optional(above_zero(parse_count)), "Failed attempts after which an entry is a dead letter."),
    ] = 5
    max_keys: Annotated[
        int, Rule(above_zero(parse_count), "How many of the newest pending keys are checked for duplicates.")
    ] = 100_000
    when_full: Annotated[
        WhenFull, Rule(one_of(WhenFull), "At a limit: `drop_oldest`, `raise` or `block`.")
    ] = "drop_oldest"
    block_timeout: Annotated[float, Rule(parse_duration, "How long a push waits for room under `block`.")] = (
        30.0
    )
    store_timeout: Annotated[
        float,
        Rule(above_zero(parse_duration), "How long one disk operation may hang before it counts as failed."),
    ] = 10.0
    encryption_key_file: Annotated[
        Path | None, Rule(optional(parse_path), "The key that encrypts stored data; created on first use.")
    ] = None
    handle_sigterm: Annotated[
        bool, Rule(parse_switch, "Whether SIGTERM stores everything before it ends the process.")
    ] = True


class BufferOptions(TypedDict, total=False):
    """The settings as keyword arguments."""

    name: str
    max_memory_bytes: Size
    max_disk_bytes: Size
    flush_ratio: float
    max_disk_fraction: float | None
    disk_limit_scope: LimitScope
    sync_interval: Duration | None
    max_entries: int | None
    max_age: Duration | None
    max_attempts: int | None
    max_keys: int
    when_full: WhenFull
    block_timeout: Duration
    store_timeout: Duration
    encryption_key_file: PathLike | None
    handle_sigterm: bool


@cache
def rules(kind: type) -> dict[str, Rule]:
    """The rule of each setting of a settings class."""
    return {name: hint.__metadata__[0] for name, hint in get_type_hints(kind, include_extras=True).items()}


def show_setting(name: str, value: object) -> str:
    """A setting's value as people write it. It reads back as the same value."""
    if isinstance(value, int) and name.endswith("_bytes"):
        forms = format_size(value), f"{value // MIB}MiB", str(value)
        return next(text for text in forms if parse_size(text) == value)
    if isinstance(value, float) and name.endswith(_DURATIONS):
        text = format_duration(value)
        return text if parse_duration(text) == value else f"{value}s"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def write_delay_for(sync_interval: float | None) -> float:
    """Seconds after a push at which its write begins, so that it is done when the interval is up."""
    interval = sync_interval or 1.0
    return interval - min(interval / 2, 0.25)
