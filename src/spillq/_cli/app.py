"""The group of commands, and how their errors reach the user."""

from contextlib import suppress
from importlib import import_module
from typing import Any

import click

from spillq import ConfigError, SpillqError
from spillq._cli.output import Exit, Failure, warnings_to_stderr

COMMANDS = ("forward", "replay", "inspect", "dump", "verify", "dead", "purge", "config", "tune")


class _Commands(click.Group):
    """Imports only the command that runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"spillq._cli.commands.{cmd_name}").command
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _refuse_repeats(command, click.Context(command, ctx), rest)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings_to_stderr():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly, as `spillq dump | head` needs
        except ConfigError as error:
            raise Failure(str(error), Exit.MISTAKE) from error
        except (SpillqError, OSError) as error:
            raise Failure(str(error)) from error


def _refuse_repeats(command: click.Command, ctx: click.Context, arguments: list[str]) -> None:
    """Click would keep the last value, and ignore the others."""
    with suppress(click.UsageError):  # the command itself reports it
        given = command.make_parser(ctx).parse_args(list(arguments))[2]
        for option in given:
            takes_one = isinstance(option, click.Option) and not (option.multiple or option.is_flag)
            if takes_one and given.count(option) > 1:
                raise ConfigError(f"{option.opts[0]} was given twice, and only one can apply")


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="spillq")
def app() -> None:
    """Forward lines through a retry buffer; size one, look inside it, and repair it.

    \b
    Exit codes:
      0  done
      1  damage, loss or a failing store
      2  a mistake in the command or the settings
      3  a live process holds the lane
      4  entries stay undelivered on disk
    """
