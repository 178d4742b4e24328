"""The fuse stage: an ONNX export becomes a file of plugin nodes, with a report."""

import json
from pathlib import Path

from pipeline import files
from pipeline.artifact import beside
from pipeline.artifact.inspection import describe, fusion_lines, leftover_lines, rounding_lines
from pipeline.artifact.record import DEFAULT, Record, Refusal
from pipeline.artifact.saving import require_onnx_target, save_model
from pipeline.artifact.source import SOURCE, export_of
from pipeline.console import say
from pipeline.passes.fusion import fuse_model, record_of
from pipeline.passes.io.reading import read_model
from pipeline.passes.ir.model import Model
from pipeline.passes.quantised import trained
from pipeline.plugins.errors import BertfuseError
from pipeline.settings import Settings


def _say_what_is_missing(found: Record | Refusal | None) -> None:
    if isinstance(found, Refusal):
        say(f"The model will take tensors but no text: {found.refusal}.")
    elif found and (kinds := [module.kind for module in found.routes[DEFAULT].modules]):
        say(
            f"The graph lacks the model's modules {', '.join(kinds)}, so `run` and TextModel apply them on the CPU. "
            "An export of the model's folder has them in the graph, which is faster."
        )


def fused_from(source: Path, settings: Settings) -> tuple[Model, Path | None]:
    """The fused model, and its unfused export. A fused file is taken as it is."""
    model = read_model(source)
    if any("plugin_version" in node.attrs for node in model.graph.nodes):
        raise BertfuseError(f"{source} is an engine's lowered graph: give the export or the fused file")
    export = source if record_of(model) is None else export_of(model, source)
    if export is source:
        _say_what_is_missing(beside.adopt(model, source))
    fuse_model(model)
    if settings.strict and (left := leftover_lines(describe(model))):
        raise BertfuseError("\n".join([f"--strict forbids leaving these nodes of {source} unfused:", *left]))
    for line in rounding_lines(trained.dropped_pairs(model)):
        say(line)
    return model, export


def fuse(source: Path, output: Path, settings: Settings) -> None:
    require_onnx_target(output, source)
    model, export = fused_from(source, settings)
    if export is not None:
        require_onnx_target(output, export)
        model.metadata[SOURCE] = files.relative_path(export, output.parent)
    description, report = describe(model), output.with_suffix(".report.json")
    with files.whole_file(report) as file:
        file.write(json.dumps(description, indent=1).encode())
        file.flush()  # a full disk must show before the model is replaced
        save_model(model, output)
    nothing = [] if description["plugin_nodes"] else [f"Found nothing to fuse in {source}."]
    say("\n".join([*nothing, *fusion_lines(description), f"Wrote {output} and {report}."]))
