"""Results as docs/benchmarks.md and its chart."""

import os
import platform
from importlib.metadata import version
from pathlib import Path

import matplotlib
import psutil

from bench.harness import ROUNDS, Comparison
from bench.queues import AFTER_A_KILL

Results = dict[str, tuple[str, list[Comparison]]]  # by title: the method, and the figures

_MET, _MISSED, _UNJUDGED = "#2a78b5", "#d1495b", "#9aa0a6"


def number(value: float) -> str:
    for scale, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= scale and value >= 1e4:
            return f"{value / scale:.3g}{suffix}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def row(comparison: Comparison) -> str:
    ratio, target = comparison.ratio, comparison.target
    against = comparison.against
    others = [
        f"{name} {number(value)}" for name, value in list(comparison.figures.items())[1:] if name != against
    ]
    if target is None:
        verdict = ""
    else:
        aim = f"{target:.3g}x" if ratio else f"{'≤' if comparison.lower_is_better else '≥'} {number(target)}"
        verdict = f"{aim}: {'met' if comparison.met else '**missed**'}"
    cells = (
        comparison.work,
        f"{number(comparison.own)} {comparison.unit}",
        f"{against} {number(comparison.figures[against])}" if against else "",
        f"{ratio:.2f}x" if ratio else "",
        verdict,
        "; ".join(others + [f"{name} {text}" for name, text in comparison.extra.items()]),
    )
    return f"| {' | '.join(cells)} |"


def _hardware() -> str:
    info = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(":")[2].strip() for line in info if line.startswith("model name")), "")
    virtual = "virtual " if any("hypervisor" in line for line in info) else ""
    file_system = next(
        (part.fstype for part in psutil.disk_partitions() if part.mountpoint == "/"), "unknown"
    )
    return (
        f"{os.cpu_count()} {virtual}cores ({model or platform.machine()}), "
        f"{psutil.virtual_memory().total / (1 << 30):.0f} GiB of memory, {file_system}, "
        f"{platform.system()}, CPython {platform.python_version()}"
    )


def write(results: Results, docs: Path) -> None:
    judged = [each for _, comparisons in results.values() for each in comparisons if each.met is not None]
    missed = [each for each in judged if not each.met]
    lines = [
        "# Benchmarks",
        "",
        "`make bench` measures everything on this page, in about 25 minutes, and rewrites it. It needs Linux,"
        " `redis-server` and `prometheus`. `make bench ARGS=backlog` runs one suite.",
        "",
        f"Hardware: {_hardware()}.",
        "",
        "spillq runs with its defaults, checksums and syncing on, and each peer with its own, unless a row"
        f" says otherwise. Contenders take turns within one run, and a rate is the median of {ROUNDS} rounds."
        " A ratio above 1 is a win. On a shared machine, expect a ratio to move by a fifth between runs.",
        "",
        f"{len(judged) - len(missed)} of {len(judged)} targets are met. Each miss is marked in its table.",
        "",
        "![spillq's speed as a multiple of each row's peer or baseline](benchmarks.png)",
        "",
        "| Peer | Version | After a kill |",
        "|---|---|---|",
        *(f"| {name} | {version(name)} | {promise} |" for name, promise in AFTER_A_KILL.items()),
    ]
    for title, (method, comparisons) in results.items():
        lines += ["", f"## {title}", "", method, ""]
        lines += ["| Work | spillq | Against | Ratio | Target | Also |", "|---|---|---|---|---|---|"]
        lines += map(row, comparisons)
    (docs / "benchmarks.md").write_text("\n".join(lines) + "\n")
    _draw([each for each in judged if each.ratio], docs / "benchmarks.png")


def _draw(comparisons: list[Comparison], path: Path) -> None:
    matplotlib.use("Agg")
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(11, 1.2 + 0.25 * len(comparisons)), layout="constrained")
    for position, each in enumerate(comparisons):
        axes.barh(position, each.ratio - 1, left=1, height=0.7, color=_MET if each.met else _MISSED)
        axes.plot([each.target] * 2, [position - 0.45, position + 0.45], color="black", linewidth=1.2)
        label = f"  {each.ratio:.2f}x {each.against}"
        axes.text(max(each.ratio, each.target, 1), position, label, va="center", fontsize=8)
    axes.set_yticks(
        range(len(comparisons)), [each.work.replace("`", "")[:70] for each in comparisons], fontsize=8
    )
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlim(right=max(each.ratio for each in comparisons) * 8)
    axes.set_ylim(len(comparisons) - 0.4, -0.6)
    axes.axvline(1, color=_UNJUDGED, linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("Speed against the peer or baseline. Black tick: target. Red: target missed.", fontsize=10)
    figure.savefig(path, dpi=90)
