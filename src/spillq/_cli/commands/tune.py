"""`spillq tune`: settings for a given traffic and outage, found by running the buffer on this disk."""

import sys
from pathlib import Path

import click

from spillq import ConfigError
from spillq._cli import output
from spillq._cli.options import DURATION, Parsed, json_option
from spillq._cli.output import Exit
from spillq._cli.tuning.advice import Advice, Result, Wishes, advise, candidates_for
from spillq._cli.tuning.plot import check_can_plot, draw
from spillq._cli.tuning.workload import MOST_SAMPLE_BYTES, Workload, parse_rate
from spillq._settings import above_zero, at_least, parse_memory, show_setting
from spillq._units import MIB, format_duration, format_size, parse_duration, parse_size

_RATE = Parsed("rate", parse_rate)
_SIZE = Parsed("size", above_zero(parse_size))
_HEADINGS = (
    *("", "Memory", "Flush", "Sync", "Outage\nsurvived", "Push\np99", "Push\nworst"),
    *("A kill\nloses", "Written\na day", "Catch\nup"),
)


@click.command("tune")
@click.option("--rate", type=_RATE, required=True, help="Entries a second, or such as 20/min.")
@click.option(
    "--outage", type=Parsed("duration", above_zero(parse_duration)), required=True, help="To survive."
)
@click.option("--entry-size", "--size", type=_SIZE, help="Of one entry, taken not to compress.")
@click.option(
    "--sample",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help=f"Real entries, one a line. The first {format_size(MOST_SAMPLE_BYTES)} are used.",
)
@click.option(
    "--directory",
    "--dir",
    "-d",
    type=click.Path(exists=True, file_okay=False, writable=True, path_type=Path),
    help="On the disk that the buffer will use. Trials leave nothing in it.  [default: .]",
)
@click.option("--max-loss", type=DURATION, help="What a kill may lose.  [default: 1s, if the rest allows]")
@click.option(
    "--max-memory",
    type=Parsed("size", at_least(MIB, parse_memory, format_size)),
    default="128MiB",
    help="The most to recommend.",
)
@click.option("--max-writes", type=_SIZE, help="The most to write in a day of outage, to spare flash.")
@click.option("--send-rate", type=_RATE, help="Entries a second that the destination takes.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw it: .png, .svg or .pdf.")
@json_option
def command(
    rate: float,
    outage: float,
    entry_size: int | None,
    sample: Path | None,
    directory: Path | None,
    max_loss: float | None,
    max_memory: int,
    max_writes: int | None,
    send_rate: float | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Recommend settings, by running the real buffer on this disk.

    All that is not a setting is printed as a comment, so the output is a config file.
    """
    if (entry_size is None) == (sample is None):
        raise ConfigError("give either --entry-size or --sample")
    workload = (
        Workload.from_sample(rate, outage, sample) if sample else Workload(rate, outage, entry_size or 0)
    )
    if 2 * workload.largest_entry > max_memory:
        raise ConfigError(f"entries of {format_size(workload.largest_entry)} need --max-memory of twice that")
    if plot:
        check_can_plot(plot)
    wishes = Wishes(max_loss, max_memory, max_writes, send_rate)
    candidates = candidates_for(workload, wishes)
    with output.progress("Running trials", len(candidates) + 1) as advance:
        advice = advise(directory or Path.cwd(), workload, wishes, candidates, advance)
    if as_json:
        output.print_json(advice)
    else:
        _show(workload, wishes, advice)
    if plot:
        draw(plot, workload, advice)
    for problem in advice.unmet:
        output.warn(problem)
    sys.exit(Exit.FAILED if advice.unmet else Exit.OK)


def _show(workload: Workload, wishes: Wishes, advice: Advice) -> None:
    kind = "as in the sample" if workload.sample else "taken not to compress"
    console = output.console()
    console.width = 200  # a folded row would no longer be a comment
    with console.capture() as capture:
        console.print(output.table(_HEADINGS, map(_row, advice.candidates)))
    lines = [
        f"{workload.rate:,.6g} entries a second of {format_size(workload.entry_size)}, {kind}.",
        f"An outage of {format_duration(workload.outage)} is {output.count(workload.entries)}.",
        "",
        *capture.get().splitlines(),
        "",
        "* recommended"
        + ("" if all(it.keeps_up for it in advice.candidates) else "   ! too slow for this rate"),
        "Outage survived is on the disk limit below. Writes are for a day of outage.",
        *([] if wishes.send_rate else ["Catching up assumes an instant destination; see --send-rate."]),
    ]
    click.echo("\n".join(f"# {line}".rstrip() for line in lines) + f"\n\n{advice.toml}", nl=False)


def _row(result: Result) -> tuple[str, ...]:
    return (
        "*" if result.recommended else "" if result.keeps_up else "!",
        format_size(result.max_memory_bytes),
        f"{result.flush_ratio:g}",
        show_setting("sync_interval", result.sync_interval),
        format_duration(result.outage_survived),
        f"{result.push_p99 * 1000:.2f}ms",
        f"{result.push_worst * 1000:.1f}ms",
        f"{result.kill_loses_entries:,}",
        format_size(result.written_bytes_per_day),
        "never" if result.catch_up is None else format_duration(result.catch_up),
    )
