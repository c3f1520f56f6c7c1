"""Builds settings from keyword arguments, `SPILLQ_*` variables and files, in that order of precedence."""

import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from spillq._errors import ConfigError
from spillq._forwarder_settings import ForwarderSettings
from spillq._settings import BufferSettings, PathLike, checked, is_url, parse_path, redact, rules

ConfigSource = PathLike | Mapping[str, Any] | None

TABLES: dict[str, type[Struct]] = {"buffer": BufferSettings, "forwarder": ForwarderSettings}
PREFIX = "SPILLQ_"
FILE_VARIABLE = "SPILLQ_CONFIG"
ARGUMENT, DEFAULT = "argument", "default"

_TIER = ("directory", "store")  # two ways to name one thing, so a layer that has either hides both below it
_PATHS = ("directory", "encryption_key_file")
_LARGEST_FILE = 1 << 20
_TYPO = 0.85  # how alike a name must be to one of ours to count as a slip, where others' names may appear


class Given(NamedTuple):
    value: Any
    origin: str  # ARGUMENT, DEFAULT, a variable's name or a file's path


def resolve[S: Struct](kind: type[S], arguments: Mapping[str, object]) -> S:
    """Read and check the given settings. The rest come from variables, or keep their defaults."""
    return settings_from(kind, gather(None, next(it for it in TABLES if TABLES[it] is kind), arguments))


def settings_from[S: Struct](kind: type[S], given: Mapping[str, Given]) -> S:
    return kind(**{name: _read(kind, name, it.value) for name, it in given.items()})


def arguments_from(source: ConfigSource, table: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments that one table of a TOML file or mapping, and the variables, stand for."""
    return values_of(gather(source, table, overrides))


def values_of(given: Mapping[str, Given]) -> dict[str, Any]:
    return {name: it.value for name, it in given.items()}


def gather(source: ConfigSource, table: str, overrides: Mapping[str, Any]) -> dict[str, Given]:
    """Each setting that something gives, with where it came from."""
    arguments = {name: Given(value, ARGUMENT) for name, value in overrides.items()}
    return _merge(
        _from_named_file(table), _from_source(source, table), _from_variables(TABLES[table]), arguments
    )


def variable_of(name: str) -> str:
    return PREFIX + name.upper()


def foreign_variables() -> list[str]:
    """The `SPILLQ_*` variables that name no setting. Kubernetes, for one, makes some for a service."""
    ours = _variables()
    return sorted(name for name in os.environ if name.startswith(PREFIX) and name not in ours)


def _variables() -> list[str]:
    return [variable_of(name) for kind in TABLES.values() for name in rules(kind)]


def _merge(*layers: dict[str, Given]) -> dict[str, Given]:
    merged: dict[str, Given] = {}
    for layer in layers:
        layer = {name: it for name, it in layer.items() if it.value is not None or name not in _TIER}
        if any(name in layer for name in _TIER):
            merged = {name: it for name, it in merged.items() if name not in _TIER}
        merged |= layer
    return merged


def _from_variables(kind: type[Struct]) -> dict[str, Given]:
    for variable in foreign_variables():
        spelled = [name.removeprefix(PREFIX) for name in _variables()]
        if meant := _nearest(variable.removeprefix(PREFIX).upper(), spelled, _TYPO):
            raise ConfigError(f"the variable {variable} is not a setting; did you mean {PREFIX}{meant}?")
    given = {}
    for name, rule in rules(kind).items():
        if text := os.environ.get(variable := variable_of(name), "").strip():
            checked(variable, text, rule.parse)
            given[name] = Given(text, variable)
    return given


def _from_named_file(table: str) -> dict[str, Given]:
    try:
        return _from_source(os.environ.get(FILE_VARIABLE, "").strip() or None, table)
    except ConfigError as error:
        raise ConfigError(f"{FILE_VARIABLE}: {error}") from error.__cause__


def _from_source(source: ConfigSource, table: str) -> dict[str, Given]:
    if source is None:
        return {}
    if isinstance(source, Mapping):
        origin, folder, tables = "the config mapping", None, _tables_of_mapping(source, table)
    else:
        path = checked("the config file", source, parse_path)
        origin, folder, tables = str(path), path.parent, _load(path)
    for title, settings in tables.items():
        try:
            _check_table(title, settings)
        except ConfigError as error:
            raise ConfigError(f"{origin}: {error}") from None
    given = {name: Given(value, origin) for name, value in tables.get(table, {}).items()}
    for name in given.keys() & _PATHS:
        # Beside the file, so that a service and an operator's shell mean the same place.
        if folder and rules(BufferSettings)[name].parse(given[name].value):
            given[name] = Given(str(folder / os.path.expanduser(given[name].value)), origin)
    return given


def _tables_of_mapping(source: Mapping[str, Any], table: str) -> dict[str, Any]:
    """A mapping is one table's settings, or has our tables among whatever else its program keeps there."""
    if not source.keys() & TABLES.keys():
        return {table: source}
    ours = {title: it for title, it in source.items() if _nearest(str(title).lower(), TABLES, _TYPO)}
    return {title: {} if it is None else it for title, it in ours.items()}


def _load(path: Path) -> dict[str, Any]:
    import json
    import tomllib

    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ConfigError(f"{path} is over 1MiB, which is too large for a config file")
        return tomllib.loads(io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read())
    except OSError as error:
        raise ConfigError(f"cannot read the config file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not Unicode text at byte {error.start}; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        remedy = 'Text, sizes and durations need plain quotes, as in max_disk_bytes = "1GiB"'
        hint = f". {remedy}" if str(error).startswith(("Invalid value", "Expected newline")) else ""
        raise ConfigError(f"{path} is not valid TOML: {error}{hint}") from None


def _check_table(title: str, settings: object) -> None:
    if title not in TABLES:
        if home := _table_of(title):
            raise ConfigError(f"{title} must come under a [{home}] heading")
        raise ConfigError(f"{title!r} is not a table; did you mean [{_nearest(title.lower(), TABLES)}]?")
    if not isinstance(settings, Mapping):
        raise ConfigError(f"[{title}] must be one table of settings, not a {type(settings).__name__}")
    for name, value in settings.items():
        if name in _TIER and (value is None or hasattr(value, "connect")):  # a mapping may hold a Store
            continue
        try:
            _read(TABLES[title], name, value)
        except ConfigError as error:
            raise ConfigError(f"[{title}] {error}") from None


def _read(kind: type[Struct], name: str, value: object) -> object:
    known = rules(kind)
    if name in known:
        return checked(name, value, known[name].parse)
    if home := _table_of(name):
        raise ConfigError(f"{name} is a setting of the {home}; move it there")
    shown = redact(name) if is_url(name) else name
    raise ConfigError(f"{shown!r} is not a setting; did you mean {_nearest(str(name).lower(), known)}?")


def _table_of(name: str) -> str | None:
    return next((title for title, kind in TABLES.items() if name in rules(kind)), None)


def _nearest(name: str, choices: Iterable[str], likeness: float = 0.0) -> str | None:
    import difflib

    choices = list(choices)
    # A shortened name is nearer to what it starts than to another name of its own length.
    longer = [choice for choice in choices if not likeness and choice.startswith(name)]
    return next(iter(difflib.get_close_matches(name, longer or choices, 1, likeness)), None)
