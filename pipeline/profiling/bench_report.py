"""Shows `bench`'s results as tables and as a plot."""

from pathlib import Path

from pipeline import files
from pipeline.plugins.errors import BertfuseError
from pipeline.profiling.bench import Results

_FORMATS = (".png", ".svg", ".pdf")


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def _title(results: Results) -> str:
    return f"{results['gpu']}, {results['backend']} backend, {results['precision'].upper()}"


def _names(results: Results) -> list[str]:
    return [f"{shape['batch']} x {shape['sequence']}" for shape in results["shapes"]]


def as_text(results: Results) -> str:
    shapes, names = results["shapes"], _names(results)
    speeds = [
        [
            name,
            *(f"{ms:.3f}" for ms in s["latency_ms"].values()),
            f"{s['sequences_per_second']:,.0f}",
            f"{s['tokens_per_second']:,.0f}",
        ]
        for name, s in zip(names, shapes, strict=True)
    ]
    plugins = [[op, *(f"{shape['plugin_ms'][op]:.3f}" for shape in shapes)] for op in shapes[0]["plugin_ms"]]
    lines = [
        f"{_title(results)}: {results['gpu_memory_mib']:,.0f} MiB of GPU memory.",
        "Times include copying NumPy arrays in and out.",
        "",
    ]
    lines += _table([["Texts x tokens", "median ms", "p90 ms", "p99 ms", "texts/s", "tokens/s"], *speeds])
    return "\n".join([*lines, "", *_table([["GPU ms by fused node", *names], *plugins])] if plugins else lines)


def require_plot_target(path: Path) -> None:
    if path.suffix not in _FORMATS:
        raise BertfuseError(f"--plot takes a file that ends in {', '.join(_FORMATS)}, not {path}")


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    shapes, names = results["shapes"], _names(results)
    figure = Figure(figsize=(13, 1.8 + 0.4 * len(names)), layout="constrained")
    latency, throughput, shares = figure.subplots(1, 3, sharey=True)
    latency.bar_label(latency.barh(names, [shape["latency_ms"]["p50"] for shape in shapes]), fmt=" {:.3f}")
    throughput.bar_label(throughput.barh(names, [shape["sequences_per_second"] for shape in shapes]), fmt=" {:,.0f}")
    start = [0.0] * len(shapes)
    for op in shapes[0]["plugin_ms"]:
        parts = [100 * shape["plugin_ms"][op] / sum(shape["plugin_ms"].values()) for shape in shapes]
        shares.barh(names, parts, left=start, label=op)
        start = [before + part for before, part in zip(start, parts, strict=True)]
    for axes, label in ((latency, "Median latency, ms"), (throughput, "Texts a second"), (shares, "% of GPU time")):
        axes.set_xlabel(label)
        axes.margins(x=0 if axes is shares else 0.25)
    latency.invert_yaxis()
    latency.set_ylabel("Texts x tokens")
    if shapes[0]["plugin_ms"]:
        figure.legend(loc="outside right center", frameon=False)
    figure.suptitle(_title(results))
    with files.whole_file(path) as file:
        figure.savefig(file, format=path.suffix[1:])
