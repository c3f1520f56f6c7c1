"""All that the commands print. Stored text passes through `safe` or JSON's escapes, and is never markup."""

import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import TYPE_CHECKING

import click
import msgspec

from spillq._units import format_duration

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.table import Table

_PIPE_WIDTH = 200  # a pipe has no edge to wrap at


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    MISTAKE = 2
    HELD = 3
    UNDELIVERED = 4


class Failure(click.ClickException):
    def __init__(self, message: str, code: Exit = Exit.FAILED) -> None:
        super().__init__(safe(message))
        self.exit_code = code  # type: ignore[misc]


def safe(text: object) -> str:
    """Text with every character that a terminal might act on, or hide, written as an escape."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    click.echo(safe(message))


def warn(message: str) -> None:
    click.echo(f"spillq: {safe(message)}", file=sys.stderr)


def print_json(value: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value, enc_hook=str, str_keys=True)))


def count(number: int, one: str = "entry", many: str = "entries") -> str:
    return f"{number:,} {one if number == 1 else many}"


def when(moment: float | None, now: float) -> str:
    if moment is None:
        return "never"
    span = format_duration(round(abs(now - moment)))
    return f"in {span}" if moment > now else f"{span} ago"


def console() -> Console:
    from rich.console import Console

    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def show(renderable: RenderableType) -> None:
    console().print(renderable)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, left: Sequence[int] = (0,)) -> Table:
    """A table whose columns are set to the right, but for those in `left`."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    result = Table(box=box.SIMPLE_HEAD, show_header=any(headings), show_edge=False, pad_edge=False)
    result.collapse_padding = True
    for index, heading in enumerate(headings):
        result.add_column(heading, justify="left" if index in left else "right", overflow="fold")
    for row in rows:
        result.add_row(*(Text(safe(cell)) for cell in row))
    return result


@contextmanager
def progress(title: str, total: float | None, *, wanted: bool = True) -> Iterator[Callable[[float], None]]:
    """A bar on standard error, if that is a terminal. It yields the function that advances it."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(task, amount)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


@contextmanager
def warnings_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("spillq"), _Warnings(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
