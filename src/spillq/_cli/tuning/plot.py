"""The trade-off between what a kill loses and what the disk pays."""

from pathlib import Path
from typing import TYPE_CHECKING

from spillq import ConfigError
from spillq._cli.tuning.advice import DAY, Advice, Result
from spillq._cli.tuning.workload import Workload
from spillq._settings import show_setting
from spillq._units import MIB, format_duration, format_size

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FORMATS = (".png", ".svg", ".pdf")
_PLAIN, _CHOSEN, _GUIDE = "#8fa8bf", "#d9660f", "#444444"


def check_can_plot(path: Path) -> None:
    """Fail before the trials, not after them."""
    if path.suffix.lower() not in _FORMATS:
        raise ConfigError(f"--plot cannot be {str(path)!r}: the name must end in {', '.join(_FORMATS)}")
    if not path.parent.is_dir():
        raise ConfigError(f"--plot cannot be {str(path)!r}: there is no directory {path.parent}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ConfigError("--plot needs spillq's `plot` extra (matplotlib)") from None


def draw(path: Path, workload: Workload, advice: Advice) -> None:
    from matplotlib.figure import Figure

    results = advice.candidates
    figure = Figure(figsize=(12, 1.9 + 0.36 * len(results)), dpi=110, layout="constrained")
    loss, wear, survival, stall = figure.subplots(1, 4, sharey=True)
    lost = [it.kill_loses_entries for it in results]
    _bars(loss, "Entries that a kill loses", results, lost, [f"{it:,}" for it in lost])
    written = [it.written_bytes_per_day for it in results]
    _bars(wear, "Written in a day of outage", results, written, [format_size(it) for it in written])
    survived = [it.outage_survived for it in results]
    disk = show_setting("max_disk_bytes", advice.settings["max_disk_bytes"])
    _bars(survival, f"Outage survived on {disk}", results, survived, [format_duration(it) for it in survived])
    worst = [it.push_worst for it in results]
    _bars(stall, "Slowest push", results, worst, [format_duration(it) for it in worst])
    payload = workload.rate * workload.entry_size * DAY
    _guide(wear, payload, f"payload: {format_size(payload)}")
    _guide(survival, workload.outage, f"wanted: {format_duration(workload.outage)}")
    loss.set_yticks(range(len(results)), [_label(it) for it in results])
    loss.invert_yaxis()
    traffic = f"{workload.rate:,.6g} entries a second of {format_size(workload.entry_size)}"
    figure.suptitle(
        f"Syncing less often spares the disk, and a kill loses more\n{traffic}; orange is recommended"
    )
    figure.savefig(path)


def _label(result: Result) -> str:
    sync = show_setting("sync_interval", result.sync_interval)
    slow = "" if result.keeps_up else " (too slow)"
    return f"sync {sync}, {result.max_memory_bytes / MIB:g}MiB, flush {result.flush_ratio:g}{slow}"


def _bars(
    axes: Axes, title: str, results: list[Result], values: list[int] | list[float], labels: list[str]
) -> None:
    colors = [_CHOSEN if it.recommended else _PLAIN for it in results]
    bars = axes.barh(range(len(results)), values, color=colors)
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    axes.bar_label(bars, labels, padding=4, fontsize=9, bbox=backing)
    axes.set_title(title, fontsize=11, loc="left")
    axes.set_xlim(0, 1.35 * max(values) or 1)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _guide(axes: Axes, at: float, text: str) -> None:
    axes.axvline(at, color=_GUIDE, linestyle=":", linewidth=1)
    axes.set_xticks([at], [text], fontsize=9)
    axes.set_xlim(0, max(axes.get_xlim()[1], 1.1 * at))
