"""The export stage: a HuggingFace model becomes an ONNX file with dynamic shapes, checked against its own library."""

import functools
import gc
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers

from pipeline.artifact import record, tokenizer
from pipeline.artifact.loading import Artifact
from pipeline.artifact.saving import require_onnx_target, save_model
from pipeline.artifact.signature import Signature
from pipeline.artifact.source import MODEL_NAME
from pipeline.console import printable, say
from pipeline.importers import checkpoints, huggingface
from pipeline.importers.loaded import Loaded, Traceable, fix_rotary_positions
from pipeline.passes.fusion import POSITIONS
from pipeline.passes.io.reading import read_model
from pipeline.passes.ir.model import Model
from pipeline.passes.quantised import trained
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.errors import BertfuseError
from pipeline.settings import Settings, say_no_checkpoint
from pipeline.stages.text_check import check_text
from pipeline.validation.feeds import make_feed, odd_feed
from pipeline.validation.judge import Comparison
from pipeline.validation.runners import ModelRunner, SessionRunner, compare

OPSET = 20
_LEAST_COSINE = 0.9999995  # an error of 1e-3 of a vector's length


@contextmanager
def _quietly() -> Iterator[None]:
    """The libraries warn of things that we check ourselves."""
    level, bars = logging.root.manager.disable, transformers.logging.is_progress_bar_enabled()
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    finally:
        logging.disable(level)
        if bars:
            transformers.logging.enable_progress_bar()


def _trace(module: Traceable, folder: Path) -> Model:
    # Sizes of 0 and 1, equal sizes and shared tensors would all be taken for facts about every input.
    example = tuple(torch.ones(2, 9, dtype=torch.int64) * (name != "token_type_ids") for name in module.inputs)
    example[1][1, 6:] = 0
    axes = tuple({0: "batch", 1: "sequence"} for _ in example)
    try:
        program = torch.onnx.export(
            module,
            example,
            input_names=module.inputs,
            output_names=module.outputs,
            dynamic_shapes=(axes,),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise BertfuseError(f"PyTorch could not export the model: {error.__cause__ or error}") from error
    program.save(folder / "traced.onnx", external_data=True)
    model = read_model(folder / "traced.onnx")
    for tensor in model.graph.inputs:
        tensor.shape = ["batch", "sequence"]
    return model


def _run_in_pytorch(module: Traceable, feeds: Arrays) -> Arrays:
    results = module(*(torch.from_numpy(feeds[name]) for name in module.inputs))
    return {name: result.numpy() for name, result in zip(module.outputs, results, strict=True)}


def _check(model: Model, loaded: Loaded, path: Path) -> None:
    """Tensors against PyTorch, at other sizes than the traced ones, and then texts against the model's library."""
    signature, run = Signature.of(model.graph), functools.partial(_run_in_pytorch, loaded.module)
    odd = odd_feed(signature, (3, loaded.positions), tokenizer.load(loaded.tokenizer))
    comparison = Comparison([make_feed(signature, 1, 4, ("none",)), odd], _LEAST_COSINE, ())
    compare(ModelRunner(model), (SessionRunner(run, signature), comparison))
    if fault := comparison.first_fault:
        raise BertfuseError(f"the export differs from PyTorch: '{fault.output}' {fault.fault} on {fault.feed}")
    say(f"The export agrees with PyTorch within {max(each.largest_difference for each in comparison.verdicts):.1g}.")
    if isinstance(loaded.record, record.Refusal):
        say(f"It will take tensors but no text: {loaded.record.refusal}.")
    elif loaded.library:
        count = check_text(Artifact(path, model, None, signature, None), loaded.library, run)
        say(f"It answers {count} texts as {loaded.library.name} does.")


def _write(name: str, output: Path, settings: Settings) -> None:
    with _quietly(), tempfile.TemporaryDirectory() as folder:
        checkpoint = checkpoints.find(name, settings)
        if not checkpoint:
            say_no_checkpoint(name, settings)
        ranges = checkpoints.convert(checkpoint, Path(folder) / "converted", settings) if checkpoint else {}
        loaded = huggingface.load(f"{folder}/converted" if checkpoint else name, settings.task)
        say(f"Exporting {name} for {loaded.task}{'' if loaded.tokenizer else ' (with no tokenizer)'}...")
        if stretches := fix_rotary_positions(loaded.module):
            say(f"It will take {loaded.positions} tokens: past that, the model stretches its rotary positions.")
        model = _trace(loaded.module, Path(folder))
        model.metadata = loaded.tokenizer | ({record.KEY: record.as_json(loaded.record)} if loaded.record else {})
        model.metadata |= {POSITIONS: str(loaded.positions)} if stretches else {}
        _check(model, loaded, output)
        trained.store(model, ranges)
        model.metadata[MODEL_NAME] = printable(Path(name).resolve().name if Path(name).exists() else name)
        save_model(model, output)


def write_export(name: str, output: Path, settings: Settings) -> None:
    _write(name, output, settings)
    gc.collect()  # two more copies of the weights lie in cycles, and the next stage needs the memory


def export(name: str, output: Path, settings: Settings) -> None:
    require_onnx_target(output, checkpoints.find(name, settings))
    write_export(name, output, settings)
    say(f"Wrote {output}.")
