"""All four stages in one call."""

import gc
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline import backends
from pipeline.artifact.inspection import describe, fusion_lines
from pipeline.artifact.loading import Artifact
from pipeline.artifact.manifest import RTX
from pipeline.console import say
from pipeline.passes.limits.run_cost import read_runnable
from pipeline.plugins.native import library
from pipeline.settings import DEFAULT_MODEL, ENGINE, EXPORTED, Settings, resolve, say_no_checkpoint
from pipeline.stages.build import build_into, engine_folder
from pipeline.stages.fuse import fused_from
from pipeline.stages.validate import check


def compile_with(model: str, output: Path, settings: Settings) -> Path:
    if backends.choose(settings.backend)[0] != RTX:
        library.find_compiler()  # before the export, which takes a while
    source = Path(model)
    with engine_folder(output, source) as folder:
        if source.suffix != ".onnx" or settings.config_dir:
            from pipeline.stages.export import write_export

            write_export(model, source := folder / EXPORTED.name, settings)
        else:
            say_no_checkpoint(model, settings)
        say("Fusing...")
        fused, export = fused_from(source, settings)
        say("\n".join(fusion_lines(describe(fused))))
        build_into(folder, fused, export, settings)
        del fused
        gc.collect()  # a graph is full of cycles, and the check needs its memory
        say("Checking the engine against the original model...")
        report = check(
            Artifact.at(folder),
            read_runnable(export if export and export.is_file() else source),
            least_cosine=settings.min_cosine,
        )
        say("\n".join(report.lines()))
    say(report.conclusion())
    return output


def compile(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    output: str | os.PathLike[str] = ENGINE,
    *,
    config: str | Path | Mapping[str, Any] | None = None,
    **settings: Any,
) -> Path:
    """Exports, fuses, builds and validates. `model` is a Hub name, a model folder or an ONNX file.

    Settings have their TOML names, such as task, precision, batch_size, sequence_length and backend.
    Returns the engine folder, which is written only if validation passes.
    """
    return compile_with(os.fspath(model), Path(output), resolve(config, settings))
