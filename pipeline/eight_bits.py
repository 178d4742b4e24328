"""What an 8-bit build does first: calibrates and guards, or takes the ranges from a cache or from training."""

import hashlib
import json
import random
import zipfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from pipeline import calibration, files, tokenizer
from pipeline.console import say
from pipeline.passes import trained
from pipeline.passes.lowering.quantisation import Quantisation
from pipeline.passes.model import Model, constants
from pipeline.plugins import ops
from pipeline.plugins.dtypes import EIGHT_BITS, FLOAT32, Arrays
from pipeline.plugins.errors import BertfuseError, require_format
from pipeline.settings import DEFAULT_SEQUENCE, Settings
from pipeline.signature import MASK, Signature
from pipeline.text.batches import encode, feeds_of
from pipeline.text.examples import read_examples

FORMAT = 2
_FEWEST_EXAMPLES, _MOST_HELD_BACK = 4, 32


@dataclass(frozen=True)
class Calibration:
    """It holds nothing of the examples' text."""

    format: int
    model: str  # a digest of the weights
    precision: str
    ranges: dict[str, list[list[float]]]  # of each GEMM's input, as in Quantisation
    in_fp16: list[str]
    loss: float


def _digest(fused: Model) -> str:
    digest = hashlib.sha256(repr([(node.op, sorted(node.attrs.items())) for node in fused.graph.nodes]).encode())
    for tensor in sorted(constants(fused.graph), key=lambda tensor: tensor.name):
        digest.update(np.ascontiguousarray(tensor.values).data)
    return digest.hexdigest()


def _from_tensors(path: Path, signature: Signature, count: int) -> list[Arrays]:
    try:
        with np.load(path) as archive:
            arrays = dict(archive)
    except (OSError, ValueError, TypeError, zipfile.BadZipFile) as error:
        raise BertfuseError(f"{path} is not an .npz file of input tensors: {error}") from error
    signature.require_names(arrays)
    arrays = {each.name: each.checked(arrays[each.name]).astype(each.dtype) for each in signature.inputs}
    rows = min(len(np.atleast_1d(array)) for array in arrays.values())
    examples: list[Arrays] = []
    for row in random.Random(0).sample(range(rows), min(count, rows)):
        example = {name: np.atleast_1d(array)[[row] * (signature.fixed(0) or 1)] for name, array in arrays.items()}
        signature.require_shapes([array.shape for array in example.values()], [])
        masks = [example[each.name][0] != 0 for each in signature.inputs if each.role == MASK]
        drops_padding = (
            masks and masks[0].any() and not signature.fixed(1) and all(a.ndim == 2 for a in example.values())
        )
        examples.append({name: array[:, masks[0]] for name, array in example.items()} if drops_padding else example)
    return examples


def _from_text(path: Path, fused: Model, signature: Signature, count: int) -> list[Arrays]:
    texts = [example.texts for example in read_examples(path)]
    if any("embedding" in name for name in signature.outputs):  # such a model sees each text of a pair alone
        texts = [(text,) for pair in texts for text in pair]
    texts = list(dict.fromkeys(texts))
    chosen = random.Random(0).sample(texts, min(count, len(texts)))
    longest = signature.fixed(1) or min(signature.longest or DEFAULT_SEQUENCE, DEFAULT_SEQUENCE)
    return [feeds_of(signature, [encoding]) for encoding in encode(tokenizer.load(fused.metadata), chosen, longest)]


def _calibrate(fused: Model, model: Model, digest: str, settings: Settings, show: calibration.Show) -> Calibration:
    path, signature = Path(settings.calib), Signature.of(fused.graph)
    if path.suffix == ".npz":
        examples = _from_tensors(path, signature, settings.calib_num)
    else:
        examples = _from_text(path, fused, signature, settings.calib_num)
    if len(examples) < _FEWEST_EXAMPLES:
        raise BertfuseError(f"calibration needs {_FEWEST_EXAMPLES} different examples or more, and got {len(examples)}")
    held_back = min(len(examples) // 4, _MOST_HELD_BACK)
    ranges = calibration.measure_ranges(model, examples[held_back:], show)
    if settings.precision == "fp8":  # it has one scale for all channels
        ranges = {name: np.array([[extent.min()], [extent.max()]]) for name, extent in ranges.items()}
    guard = calibration.Guard(model, Quantisation(EIGHT_BITS[settings.precision], ranges), examples[:held_back])
    listed = {name: extent.tolist() for name, extent in ranges.items()}
    return Calibration(FORMAT, digest, settings.precision, listed, *guard.choose(settings.accuracy_budget, show))


def _read_cache(path: Path, digest: str, model: Model) -> Calibration:
    try:
        fields = json.loads(path.read_bytes())
        require_format(f"the calibration cache {path}", fields["format"], FORMAT)
        if fields["format"] == 1:
            ranges = {name: [[-peak], [peak]] for name, peak in fields.pop("peaks").items()}
            fields |= {"precision": "fp8", "ranges": ranges}
        cached = Calibration(**fields)
        if cached.model != digest:
            raise BertfuseError(f"the calibration cache {path} belongs to another model: name another file")
        widths = {node.name: node.inputs[0].shape[-1] for node in model.graph.nodes if ops.is_plugin(node)}
        for name, extent in ((name, np.array(listed, FLOAT32)) for name, listed in cached.ranges.items()):
            if name in widths and (extent.shape not in [(2, 1), (2, widths[name])] or not np.isfinite(extent).all()):
                raise ValueError(f"the range of '{name}' is damaged")
        return replace(cached, in_fp16=list(map(str, cached.in_fp16)), loss=float(cached.loss))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BertfuseError(f"{path} is not a bertfuse calibration cache ({error}): name another file") from error


def _calibration(fused: Model, model: Model, settings: Settings, show: calibration.Show) -> Calibration:
    """New examples replace the cache of the same model and precision."""
    cache, digest = Path(settings.calib_path) if settings.calib_path else None, _digest(fused)
    result = _read_cache(cache, digest, model) if cache and cache.exists() else None
    if result and result.precision != settings.precision:
        raise BertfuseError(f"the calibration cache {cache} is for --{result.precision}: name another file")
    if settings.calib:
        result = _calibrate(fused, model, digest, settings, show)
        if cache:
            with files.whole_file(cache) as file:
                file.write(json.dumps(asdict(result)).encode())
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
        readers = [each for each in node.outputs[0].outputs if ops.is_plugin(each, ops.SkipLayerNorm, ops.QKVToContext)]
        for each in (node, *(reader for reader in readers if reader.inputs[0] is node.outputs[0])):
            ranges[each.name] = np.array(given[node.name], FLOAT32)[:, None]
    return ranges


def uses_trained_ranges(fused: Model, settings: Settings) -> bool:
    examples = settings.calib or (settings.calib_path and Path(settings.calib_path).exists())
    return settings.precision in EIGHT_BITS and not examples and bool(trained.input_ranges(fused))


def choose_gemms(fused: Model, settings: Settings, show: calibration.Show, model: Model) -> Quantisation:
    """`model` is the restructured form of `fused`."""
    if is_trained := uses_trained_ranges(fused, settings):
        ranges = _trained_ranges(fused)
        remark = "The ranges are the model's own. With no examples, the guard did not run: --calib calibrates afresh."
    else:
        result = _calibration(fused, model, settings, show)
        ranges = {name: np.array(each, FLOAT32) for name, each in result.ranges.items() if name not in result.in_fp16}
        remark = f"1 - cosine on held-back examples: {result.loss:.2g}."
        remark += f"\nKept in FP16 to meet --accuracy-budget: {', '.join(result.in_fp16)}." * bool(result.in_fp16)
    work = calibration.work_of(model)
    if not (chosen := {name: ranges[name] for name in work if name in ranges}):
        raise BertfuseError("no GEMM that can run in 8 bits has a range: give --calib FILE, or build with --fp16")
    share = sum(work[name] for name in chosen) / sum(work.values())
    say(f"{settings.precision.upper()}: {len(chosen)} of {len(work)} GEMMs, {share:.0%} of their work. {remark}")
    return Quantisation(EIGHT_BITS[settings.precision], chosen, is_trained)
