"""Turns tokenised texts into a model's padded inputs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pipeline.plugins.errors import BertfuseError
from pipeline.signature import IDS, MASK, POSITIONS, TYPES, Signature

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer


def encode(
    tokenizer: "Tokenizer | None", texts: Sequence[tuple[str, ...]], longest: int, stride: int = 0
) -> list["Encoding"]:
    """Texts are cut at `longest`. With a stride, only the second is, and its other windows are in `overflowing`."""
    if tokenizer is None:
        raise BertfuseError("the model has no tokenizer to read text with: put its tokenizer.json beside the export")
    tokenizer.enable_truncation(longest, stride=stride, strategy="only_second" if stride else "longest_first")
    try:
        return tokenizer.encode_batch([text if len(text) > 1 else text[0] for text in texts])
    except Exception as error:  # the library raises nothing narrower
        raise BertfuseError(f"the texts cannot be tokenised within {longest} tokens: {error}") from error
    finally:
        tokenizer.no_truncation()


def feeds_of(signature: Signature, encodings: Sequence["Encoding"]) -> dict[str, np.ndarray]:
    """Padded on the right. A model with a fixed batch size gets the rows repeated."""
    batch = signature.fixed(0) or len(encodings)
    sequence = signature.fixed(1) or max(len(encoding.ids) for encoding in encodings)
    feeds = {}
    for each in signature.inputs:
        if each.role not in (IDS, TYPES, POSITIONS, MASK) or len(each.shape) != 2:
            raise BertfuseError(f"the model's input '{each.name}' cannot be made from text")
        feeds[each.name] = values = np.zeros(each.shape_at(batch, sequence), each.dtype)
        for row in range(len(values)):
            encoding = encodings[row % len(encodings)]
            by_role = {IDS: encoding.ids, TYPES: encoding.type_ids, POSITIONS: range(len(encoding.ids)), MASK: 1}
            values[row, : len(encoding.ids)] = by_role[each.role]
    return feeds
