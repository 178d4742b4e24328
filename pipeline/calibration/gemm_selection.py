"""What an 8-bit build does first: calibrates and guards, or takes the ranges from a cache or from training."""

from pathlib import Path

import numpy as np

from pipeline.calibration import calibration_cache, calibration_examples, measuring, unusual_examples
from pipeline.calibration.calibration_cache import FORMAT, Calibration
from pipeline.calibration.guard import Guard
from pipeline.console import say
from pipeline.passes.ir.model import Model
from pipeline.passes.lowering.quantisation import Quantisation
from pipeline.passes.quantised import trained
from pipeline.plugins import ops
from pipeline.plugins.dtypes import EIGHT_BITS, FLOAT32
from pipeline.plugins.errors import BertfuseError
from pipeline.settings import Settings

_FEWEST_EXAMPLES, _MOST_HELD_BACK = 4, 32


def _calibrate(fused: Model, model: Model, digest: str, settings: Settings, show: measuring.Show) -> Calibration:
    examples = calibration_examples.draw(Path(settings.calib), fused, settings.calib_num)
    if len(examples) < _FEWEST_EXAMPLES:
        raise BertfuseError(f"calibration needs {_FEWEST_EXAMPLES} different examples or more, and got {len(examples)}")
    held_back = min(len(examples) // 4, _MOST_HELD_BACK)
    unusual = unusual_examples.texts(fused)
    seen = [*examples[held_back:], *(feed.arrays for feed in unusual[::2])]  # the others show the guard any clipping
    if settings.precision == "int8":  # it clips whatever leaves a channel's range, where FP8 has room to spare
        seen += unusual_examples.random_ids(fused)
    ranges = measuring.measure_ranges(model, seen, show)
    if settings.precision == "fp8":  # it has one scale for all channels
        ranges = {name: np.array([[extent.min()], [extent.max()]]) for name, extent in ranges.items()}
    guard = Guard(model, Quantisation(EIGHT_BITS[settings.precision], ranges), examples[:held_back], unusual)
    in_fp16, loss = guard.choose(settings.accuracy_budget, show)
    say(f"Accuracy lost, as 1 - cosine similarity: {loss}.")
    listed = {name: extent.tolist() for name, extent in ranges.items()}
    return Calibration(FORMAT, digest, settings.precision, listed, in_fp16, loss.least_budget)


def _calibration(fused: Model, model: Model, settings: Settings, show: measuring.Show) -> Calibration:
    """New examples replace the cache of the same model and precision."""
    cache = Path(settings.calib_path) if settings.calib_path else None
    digest = calibration_cache.digest_of(fused) if cache else ""
    result = calibration_cache.read(cache, digest, model) if cache and cache.exists() else None
    if result and result.precision != settings.precision:
        raise BertfuseError(f"the calibration cache {cache} is for --{result.precision}: name another file")
    if settings.calib:
        result = _calibrate(fused, model, digest, settings, show)
        if cache:
            calibration_cache.write(cache, result)
    elif result is None:
        raise BertfuseError(
            f"--{settings.precision} needs examples like the model's real inputs: give --calib FILE (text, CSV, JSON "
            "Lines, SQuAD JSON or an .npz of input tensors), or --calib-path with the cache of an earlier build"
        )
    elif result.loss > settings.accuracy_budget:
        raise BertfuseError(
            f"the calibration in {cache} loses {result.loss:.2g}, more than --accuracy-budget "
            f"{settings.accuracy_budget:g}: give --calib to calibrate again"
        )
    return result


def _trained_ranges(fused: Model) -> dict[str, np.ndarray]:
    """By the names of the lowered graph, where an FC may have become part of the node that reads it."""
    given, ranges = trained.input_ranges(fused), {}
    for node in (node for node in fused.graph.nodes if node.name in given):
        readers = [each for each in node.outputs[0].outputs if ops.is_plugin(each) and not ops.of(each).is_gemm]
        for each in (node, *(reader for reader in readers if reader.inputs[0] is node.outputs[0])):
            ranges[each.name] = np.array(given[node.name], FLOAT32)[:, None]
    return ranges


def uses_trained_ranges(fused: Model, settings: Settings) -> bool:
    examples = settings.calib or (settings.calib_path and Path(settings.calib_path).exists())
    return settings.precision in EIGHT_BITS and not examples and bool(trained.input_ranges(fused))


def choose_gemms(fused: Model, settings: Settings, show: measuring.Show, model: Model) -> Quantisation:
    """`model` is the restructured form of `fused`."""
    if not (work := measuring.work_of(model)):
        raise BertfuseError("no linear layer of this model can run in 8 bits: build it with --fp16")
    if is_trained := uses_trained_ranges(fused, settings):
        ranges = _trained_ranges(fused)
        remark = "The ranges are the model's own. Accuracy was not measured: --calib does that, with new ranges."
        gemms = [node.name for node in ops.plugins_in(model.graph) if ops.of(node).is_gemm]
        if unclamped := [name for name in gemms if name in ranges and name not in work]:
            remark += f"\nThese cannot run in 8 bits, so their inputs are not clipped: {', '.join(unclamped)}."
    else:
        result = _calibration(fused, model, settings, show)
        ranges = {name: np.array(each, FLOAT32) for name, each in result.ranges.items() if name not in result.in_fp16}
        remark = f"The calibration meets an --accuracy-budget of about {result.loss:.2g}."
        remark += f"\nKept in FP16 for accuracy: {', '.join(result.in_fp16)}." * bool(result.in_fp16)
    if not (chosen := {name: ranges[name] for name in work if name in ranges}):
        raise BertfuseError(
            "no linear layer that can run in 8 bits has a range: give --calib FILE, or build with --fp16"
        )
    share = sum(work[name] for name in chosen) / sum(work.values())
    say(
        f"{settings.precision.upper()}: {len(chosen)} of {len(work)} linear layers, {share:.0%} of their work. {remark}"
    )
    return Quantisation(EIGHT_BITS[settings.precision], chosen, is_trained)
