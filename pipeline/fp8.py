"""What `build --fp8` does first: gets the examples, calibrates and guards, or takes all that from a cache."""

import hashlib
import json
import random
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from pipeline import calibration, files, tokenizer
from pipeline.console import say
from pipeline.passes import lowering
from pipeline.passes.model import Model, constants
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.errors import BertfuseError
from pipeline.settings import DEFAULT_SEQUENCE, Settings
from pipeline.signature import MASK, Signature
from pipeline.text.batches import encode, feeds_of
from pipeline.text.examples import read_examples

FORMAT = 1
_FEWEST_EXAMPLES, _MOST_HELD_BACK = 4, 32


@dataclass(frozen=True)
class Calibration:
    """It holds nothing of the examples' text."""

    format: int
    model: str  # a digest of the weights
    peaks: dict[str, float]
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


def _calibrate(fused: Model, model: Model, settings: Settings, show: calibration.Show) -> Calibration:
    path, signature = Path(settings.calib), Signature.of(fused.graph)
    if path.suffix == ".npz":
        examples = _from_tensors(path, signature, settings.calib_num)
    else:
        examples = _from_text(path, fused, signature, settings.calib_num)
    if len(examples) < _FEWEST_EXAMPLES:
        raise BertfuseError(f"calibration needs {_FEWEST_EXAMPLES} different examples or more, and got {len(examples)}")
    held_back = min(len(examples) // 4, _MOST_HELD_BACK)
    peaks = calibration.measure_peaks(model, examples[held_back:], show)
    in_fp16, loss = calibration.Guard(model, peaks, examples[:held_back]).choose(settings.accuracy_budget, show)
    return Calibration(FORMAT, _digest(fused), peaks, in_fp16, loss)


def _read_cache(path: Path, fused: Model) -> Calibration:
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] > FORMAT:
            raise ValueError(f"it has format {fields['format']}, and this release reads {FORMAT}")
        cached = Calibration(**fields)
    except (ValueError, KeyError, TypeError) as error:
        raise BertfuseError(f"{path} is not a bertfuse calibration cache ({error}): name another file") from error
    if cached.model != _digest(fused):
        raise BertfuseError(f"the calibration cache {path} belongs to another model: name another file")
    return cached


def choose_gemms(
    fused: Model, plugins: lowering.PluginConfig, settings: Settings, show: calibration.Show
) -> dict[str, float]:
    """The GEMMs to quantise, with their inputs' peaks. New examples replace the cache of the same model."""
    cache = Path(settings.calib_path) if settings.calib_path else None
    result = _read_cache(cache, fused) if cache and cache.exists() else None
    model = lowering.restructure(fused, plugins).model
    if settings.calib:
        result = _calibrate(fused, model, settings, show)
        if cache:
            with files.whole_file(cache) as file:
                file.write(json.dumps(asdict(result), indent=1).encode())
    elif result is None:
        raise BertfuseError(
            "--fp8 needs examples like the model's real inputs: give --calib FILE (text, CSV, JSON Lines, SQuAD JSON "
            "or an .npz of input tensors), or --calib-path with the cache of an earlier build"
        )
    elif result.loss > settings.accuracy_budget:
        raise BertfuseError(
            f"the calibration in {cache} loses {result.loss:.2g}, more than --accuracy-budget "
            f"{settings.accuracy_budget:g}: give --calib to calibrate again"
        )
    chosen = {name: peak for name, peak in result.peaks.items() if name not in result.in_fp16}
    work = calibration.work_of(model)
    share = sum(work.get(name, 0) for name in chosen) / sum(work.values())
    say(
        f"FP8: {len(chosen)} of {len(work)} GEMMs, {share:.0%} of their work. "
        f"1 - cosine on held-back examples: {result.loss:.2g}."
    )
    if result.in_fp16:
        say(f"Kept in FP16 to meet --accuracy-budget: {', '.join(result.in_fp16)}.")
    return chosen
