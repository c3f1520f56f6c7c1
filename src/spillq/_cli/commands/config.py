"""`spillq config`: the settings in force, and where each came from."""

from typing import Any

import click
from msgspec.structs import asdict

from spillq import ConfigError
from spillq._cli import output
from spillq._cli.options import config_option, given_settings, json_option, set_option
from spillq._config import ARGUMENT, DEFAULT, FILE_VARIABLE, TABLES, foreign_variables, settings_from
from spillq._settings import redact, show_setting
from spillq._units import format_size

_OUR_OTHER_VARIABLES = (FILE_VARIABLE, "SPILLQ_URL", "SPILLQ_HEADERS")


@click.command("config")
@click.argument("file", required=False)
@config_option
@set_option
@json_option
def command(file: str | None, config: str | None, assignments: dict[str, str], as_json: bool) -> None:
    """Check and show the settings in force, and where each came from.

    --set beats SPILLQ_* variables, which beat the file.
    """
    tables: dict[str, dict[str, dict[str, Any]]] = {}
    for title, given in given_settings(file or config, assignments).items():
        values = asdict(settings_from(TABLES[title], given))
        if values.get("store"):
            if values["directory"]:
                raise ConfigError("directory and store are both set; a buffer has one persisted tier")
            values["store"] = redact(values["store"])
        origins = {name: "--set" if it.origin == ARGUMENT else it.origin for name, it in given.items()}
        tables[title] = {
            name: {"value": it, "origin": origins.get(name, DEFAULT)} for name, it in values.items()
        }
    for variable in foreign_variables():
        if variable not in _OUR_OTHER_VARIABLES:
            output.warn(f"{variable} is not a setting of the buffer or the forwarder")
    if as_json:
        output.print_json(tables)
        return
    rows = [
        (f"{title}.{name}", _shown(name, it["value"]), it["origin"])
        for title, settings in tables.items()
        for name, it in settings.items()
    ]
    output.show(output.table(("Setting", "Value", "From"), rows, left=(0, 1, 2)))


def _shown(name: str, value: Any) -> str:
    text = show_setting(name, value)
    return f"{text} ({format_size(value)})" if name.endswith("_bytes") and text.isdigit() else text
