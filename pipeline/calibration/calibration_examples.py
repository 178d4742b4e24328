"""Calibration's inputs: examples from a file of texts or of input tensors, and unusual ones of our own."""

import random
import zipfile
import zlib
from pathlib import Path

import numpy as np

from pipeline.artifact import tokenizer
from pipeline.artifact.signature import MASK, Signature
from pipeline.passes.ir.model import Model
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.errors import BertfuseError
from pipeline.settings import DEFAULT_SEQUENCE
from pipeline.text.batches import Feeder
from pipeline.text.readers import read_examples
from pipeline.text.tokenising import SharedTokenizer
from pipeline.validation.feeds import DISTINCT_ROWS, PADDINGS, make_feed

_UNUSUAL_LENGTHS = (1, 2, 4, 8, 16, 32, 64)


def _from_tensors(path: Path, signature: Signature, count: int) -> list[Arrays]:
    try:
        with np.load(path) as archive:
            arrays = dict(archive)
    except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile, zlib.error) as error:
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
    encodings = SharedTokenizer(tokenizer.load(fused.metadata)).encode(chosen, longest)
    return [Feeder(signature).feeds([encoding]) for encoding in encodings]


def draw(path: Path, fused: Model, count: int) -> list[Arrays]:
    """At most `count`, the same on every run. Each is the feeds for one sequence."""
    signature = Signature.of(fused.graph)
    if path.suffix.lower() == ".npz":
        return _from_tensors(path, signature, count)
    return _from_text(path, fused, signature, count)


def unusual(fused: Model) -> list[Arrays]:
    """Random ids, in short sequences and under every kind of padding.

    These take a model where ordinary text does not: with no token at position 0, for one, attention loses its sink.
    """
    signature = Signature.of(fused.graph)
    lengths = [length for length in _UNUSUAL_LENGTHS if length <= (signature.longest or length)]
    feeds = (make_feed(signature, DISTINCT_ROWS, n, order) for n in lengths for order in (PADDINGS, PADDINGS[::-1]))
    return list({feed.label: feed.arrays for feed in feeds}.values())  # a fixed shape gives the same ones again
