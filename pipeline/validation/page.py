"""`validate`'s results as one self-contained HTML page."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.figure import Figure

from pipeline import files
from pipeline.artifact import inspection
from pipeline.artifact.loading import Artifact
from pipeline.artifact.source import MODEL_NAME
from pipeline.console import printable
from pipeline.validation.judge import Verdict
from pipeline.validation.report import Report

_SHOWN_SHARES = 1e-4, 1e4  # no error and infinite error sit at the plot's edges
_MOST_NAMES = 50


def _plot(layers: Sequence[Verdict]) -> str:
    """An SVG image, in base64."""
    figure = Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(np.clip([layer.share_of_limit for layer in layers], *_SHOWN_SHARES), marker="o", markersize=3)
    axes.axhline(1, color="firebrick", linewidth=1, label="the limit")
    named = range(0, len(layers), -(-len(layers) // _MOST_NAMES))
    names = [printable(layers[index].output)[:40] for index in named]
    axes.set_xticks(named, names, rotation=90, size=8, parse_math=False)
    axes.set_ylabel("Worst error, as a share of the limit")
    axes.legend()
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()


def write_page(path: Path, target: Artifact, reference: Path, report: Report, timings: str | None) -> None:
    description = inspection.describe(target.model)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8")).render(
        name=target.path.resolve().name,
        source=target.model.metadata.get(MODEL_NAME),
        reference=reference,
        manifest=target.manifest,
        report=report,
        model=description,
        meanings=inspection.MEANINGS,
        missed=inspection.missed_fusions(description),
        plot=_plot(report.layers) if report.layers else None,
        timings=timings,
    )
    with files.whole_file(path) as file:
        file.write(page.encode(errors="replace"))
