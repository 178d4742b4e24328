"""Calibration's inputs: examples from a file of texts or of input tensors."""

import itertools
import random
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.artifact.loading import Artifact
from pipeline.artifact.record import DEFAULT, DOCUMENT, QUERY, Record, Refusal, Route, Task
from pipeline.artifact.signature import MASK, Signature
from pipeline.passes.ir.model import Model
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.errors import BertfuseError
from pipeline.settings import DEFAULT_SEQUENCE
from pipeline.text.batches import Feeder
from pipeline.text.processor import Processor, Request
from pipeline.text.readers import read_examples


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


class TextInputs:
    """Makes texts into inputs as TextModel does, with the model's prompts and templates."""

    def __init__(self, fused: Model) -> None:
        signature = Signature.of(fused.graph)
        target = Artifact(Path(), fused, None, signature, None)
        record = target.text_record
        if isinstance(record, Refusal):  # its outputs are no answers, but its inputs may still be made from text
            task = Task.EMBEDDING if any("embedding" in name for name in signature.outputs) else Task.LABEL
            record = Record(task, {DEFAULT: Route(signature.outputs[0])})
        self.needs_pairs = record.needs_pairs or record.task is Task.SPAN
        self.splits_pairs = record.task.texts_taken == 1
        self._processor, self._feeder = Processor(target, record), Feeder(signature)
        self._requests: list[Request] = []
        for name in (None, QUERY, DOCUMENT, *record.routes):
            if (name or DEFAULT) in record.routes or DEFAULT in record.routes:
                request = self._processor.request(name or None)
                longest = request.longest if signature.fixed(1) else min(request.longest, DEFAULT_SEQUENCE)
                request = replace(request, route=replace(request.route, truncation="longest_first"), longest=longest)
                if request not in self._requests and not request.route.token_weights:
                    self._requests.append(request)

    def of(self, texts: Sequence[tuple[str, ...]]) -> list[Arrays]:
        """One sequence for each. They take turns as plain texts, queries and documents, where those differ."""
        return [
            self._feeder.feeds(self._processor.encodings([text], request)[0], request.route, request.prompt_length)
            for text, request in zip(texts, itertools.cycle(self._requests))
        ]


def _from_text(path: Path, fused: Model, count: int) -> list[Arrays]:
    texts, inputs = [example.texts for example in read_examples(path)], TextInputs(fused)
    if inputs.splits_pairs:
        texts = [(text,) for pair in texts for text in pair]
    texts = list(dict.fromkeys(texts))
    return inputs.of(random.Random(0).sample(texts, min(count, len(texts))))


def draw(path: Path, fused: Model, count: int) -> list[Arrays]:
    """At most `count`, the same on every run. Each is the feeds for one sequence."""
    if path.suffix.lower() == ".npz":
        return _from_tensors(path, Signature.of(fused.graph), count)
    return _from_text(path, fused, count)
