"""Polygraphy runners for the reference and for what is judged."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
from polygraphy.backend.base import BaseRunner
from polygraphy.backend.onnxrt import OnnxrtRunner
from polygraphy.common import TensorMetadata
from polygraphy.comparator import Comparator
from polygraphy.logger import G_LOGGER

from pipeline.artifact.signature import Signature
from pipeline.passes.io import cpu
from pipeline.passes.ir.model import Model
from pipeline.passes.ir.prepare import has_narrow_weights, widen
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.errors import BertfuseError
from pipeline.validation.feeds import distinct_rows
from pipeline.validation.judge import Comparison


class SessionRunner(BaseRunner):
    """Runs anything that maps feeds to outputs, such as `Session.run`."""

    def __init__(self, run: Callable[[Arrays], Arrays], signature: Signature) -> None:
        super().__init__(prefix="bertfuse")
        self._run, self._signature = run, signature

    def get_input_metadata_impl(self) -> TensorMetadata:
        metadata = TensorMetadata()
        for each in self._signature.inputs:
            metadata.add(each.name, each.dtype, [size or -1 for size in each.shape])
        return metadata

    def infer_impl(self, feed_dict: Arrays) -> "OrderedDict[str, np.ndarray]":
        start = time.perf_counter()
        outputs = OrderedDict(self._run(feed_dict))
        self.inference_time = time.perf_counter() - start
        return outputs


class ModelRunner(OnnxrtRunner):
    """A model in onnxruntime, in FP32, with graph optimisations off."""

    def __init__(self, model: Model, rows_stand_alone: bool = False, longest: int = 0) -> None:
        if has_narrow_weights(model.graph):
            model = model.copy()
            widen(model.graph)
        super().__init__(lambda: cpu.open_checked(model, longest=longest))
        self._rows_stand_alone = rows_stand_alone

    def infer_impl(self, feed_dict: Arrays, *args: Any, **kwargs: Any) -> Arrays:
        batch = max(len(array) for array in feed_dict.values())
        rows = distinct_rows(max((array.shape[1] for array in feed_dict.values() if array.ndim == 2), default=1))
        repeats = self._rows_stand_alone and batch > rows
        try:
            outputs = super().infer_impl({name: a[:rows] if repeats else a for name, a in feed_dict.items()})
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise BertfuseError(f"onnxruntime could not run the model on the test inputs: {error}") from error
        return {name: a[np.arange(batch) % rows] if repeats else a for name, a in outputs.items()}


def compare(judged: BaseRunner, *references: tuple[BaseRunner, Comparison]) -> None:
    """The comparisons have the same feeds, and each gets its verdicts."""
    feeds = [feed.arrays for feed in references[0][1].feeds]
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL), np.errstate(all="ignore"):  # its statistics overflow on span logits
        results = Comparator.run([judged, *(runner for runner, _ in references)], data_loader=feeds)
        for index, (_, comparison) in enumerate(references, 1):
            Comparator.compare_accuracy(results, comparisons=[(0, index)], compare_func=comparison)
