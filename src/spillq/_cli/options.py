"""Arguments and options that several commands share."""

import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from spillq import BufferSettings, ConfigError
from spillq._cli.output import Exit, Failure, safe
from spillq._config import FILE_VARIABLE, TABLES, ConfigSource, Given, gather
from spillq._inspect.place import Place
from spillq._settings import checked, rules
from spillq._units import parse_duration


class Parsed(click.ParamType):  # type: ignore[type-arg]  # it is generic only in newer releases
    """An option that is read as the settings are."""

    def __init__(self, name: str, parse: Callable[[object], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return checked(param.opts[0] if param else self.name, value, self._parse)


DURATION = Parsed("duration", parse_duration)


def _place(_: click.Context, __: click.Parameter, value: str) -> Place:
    return Place(value)


def _local_place(ctx: click.Context, param: click.Parameter, value: str) -> Place:
    if not (place := Place(value)).directory:
        raise ConfigError(f"{ctx.command.name} works on a directory's files, and {place} is a server")
    return place


def _key_file(_: click.Context, __: click.Parameter, value: str | None) -> Path | None:
    path = checked("--key-file", value, rules(BufferSettings)["encryption_key_file"].parse)
    if isinstance(path, Path) and not path.exists():  # opening a buffer would make a new key there
        raise ConfigError(f"the key file {path} does not exist")
    return path if isinstance(path, Path) else None


def once_each(option: str, pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise ConfigError(f"{option} {name} was given twice, and only one can apply")
    return found


def _assignments(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in value for value in values):
        raise ConfigError("--set takes NAME=VALUE, as in --set max_disk_bytes=5GiB")
    pairs = (it.split("=", 1) for it in values)
    return once_each("--set", ((name.strip().replace("-", "_"), text) for name, text in pairs))


place_argument = click.argument("place", metavar="DIR_OR_URL", callback=_place)
directory_argument = click.argument("place", metavar="DIR", callback=_local_place)
lane_option = click.option("--lane", "--name", "lane", metavar="NAME", help="Only this lane.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first. Only a terminal is asked.")
key_option = click.option(
    "--key-file",
    metavar="FILE",
    envvar="SPILLQ_ENCRYPTION_KEY_FILE",
    callback=_key_file,
    help="The key of an encrypted store.",
)
config_option = click.option(
    "--config", "-c", metavar="FILE", help="A TOML file of settings, in place of the one in SPILLQ_CONFIG."
)
set_option = click.option(
    "--set",
    "assignments",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_assignments,
    help="A buffer or forwarder setting; may be repeated.",
)


def given_settings(config: ConfigSource, assignments: dict[str, str]) -> dict[str, dict[str, Given]]:
    """For each table, the settings that the file, the variables and `--set` give."""
    if config and (named := os.environ.pop(FILE_VARIABLE, None)):  # or the buffer would read that file too
        click.get_current_context().call_on_close(lambda: os.environ.update({FILE_VARIABLE: named}))
    forwarder = {name: text for name, text in assignments.items() if name in rules(TABLES["forwarder"])}
    buffer = {name: text for name, text in assignments.items() if name not in forwarder}
    return {"buffer": gather(config, "buffer", buffer), "forwarder": gather(config, "forwarder", forwarder)}


def confirm(question: str, *, yes: bool) -> None:
    if not yes and sys.stdin.isatty() and not click.confirm(safe(question), err=True):
        raise Failure("nothing was changed", Exit.FAILED)
