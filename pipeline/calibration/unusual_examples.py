"""Inputs of our own that take a model where the user's examples do not, since an engine meets those too."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pipeline.artifact import tokenizer
from pipeline.artifact.signature import MASK, Signature
from pipeline.calibration.calibration_examples import TextInputs
from pipeline.passes.ir.model import Model
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.errors import BertfuseError
from pipeline.validation.feeds import DISTINCT_ROWS, PADDINGS, Feed, make_feed

_RANDOM_LENGTHS = (1, 2, 4, 8, 16, 32, 64)
_TEXTS = Path(__file__).with_name("unusual_texts.txt").read_text(encoding="utf-8").splitlines()
# Equal tokens get equal rounding errors, which add up in attention and pooling where others cancel.
_REPEATS = {"- ": 8, "* ": 128, "= ": 32, "_ ": 192, "no ": 16, "1 ": 64, "' ": 48, ": ": 96, "and ": 128, "( ": 24}
_REPEATS |= {"ha": 100, "; ": 160, "… ": 40, "x ": 80, "0": 150, "| ": 56}
_REPEATS |= {". ": 144, "! ": 176, "? ": 72, "] ": 112}
_QUESTION = "When does the last train leave?"  # for models that take pairs
_PADDED_LENGTH = 37


def random_ids(fused: Model) -> list[Arrays]:
    """In short sequences and under every kind of padding. With no token at position 0, attention loses its sink."""
    signature = Signature.of(fused.graph)
    lengths = [length for length in _RANDOM_LENGTHS if length <= (signature.longest or length)]
    feeds = (make_feed(signature, DISTINCT_ROWS, n, order) for n in lengths for order in (PADDINGS, PADDINGS[::-1]))
    return list({feed.label: feed.arrays for feed in feeds}.values())  # a fixed shape gives the same ones again


def _encoded(fused: Model, signature: Signature) -> Iterator[Feed]:
    chosen = [*_TEXTS, *(unit * count for unit, count in _REPEATS.items())]
    try:
        inputs = TextInputs(fused)
        made = inputs.of([(_QUESTION, text) if inputs.needs_pairs else (text,) for text in chosen])
    except BertfuseError:  # the model takes only tensors
        return
    for text, arrays in zip(chosen, made, strict=True):
        # A tokenizer may know more tokens than its model.
        if all(arrays[each.name].max() < each.limit for each in signature.inputs if each.limit):
            masks = [arrays[each.name] != 0 for each in signature.inputs if each.role == MASK]
            yield Feed(text, dict(arrays), masks[0] if masks else np.ones_like(arrays[signature.inputs[0].name], bool))


def texts(fused: Model) -> list[Feed]:
    """Other scripts, digits, code, repeats, and text that is not padded on the right. None without a tokenizer."""
    signature, words = Signature.of(fused.graph), tokenizer.load(fused.metadata)
    if words is None:
        return []
    length = min(signature.longest or _PADDED_LENGTH, _PADDED_LENGTH)
    padded = [make_feed(signature, 1, length, (padding,), words) for padding in ("left", "scattered")]
    return [*_encoded(fused, signature), *padded]
