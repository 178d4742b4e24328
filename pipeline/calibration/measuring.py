"""Calibration for 8 bits, on the CPU: each GEMM input's range, then which GEMMs the budget keeps in FP16."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.io import cpu
from pipeline.passes.ir.model import Model
from pipeline.passes.lowering import quantisation
from pipeline.passes.lowering.reference import as_reference
from pipeline.plugins import ops
from pipeline.plugins.dtypes import FLOAT32, Arrays
from pipeline.plugins.errors import BertfuseError

Show = Callable[[str, int, int], None]
_RANKING_TOKENS = 768  # each GEMM is tried alone on about so many


def measure_ranges(model: Model, examples: Sequence[Arrays], show: Show = lambda *_: None) -> dict[str, np.ndarray]:
    """For each GEMM of a restructured model that can be quantised: the lowest and highest of each input channel."""
    graph = (model := model.copy()).graph
    nodes, tokens = quantisation.candidates(graph), gs.Constant("token axes", np.array([0, 1]))
    graph.outputs = []
    for node in nodes:
        for reduction in ("ReduceMin", "ReduceMax"):
            graph.outputs.append(gs.Variable(f"{reduction} for {node.name}", FLOAT32))
            graph.layer(
                op=reduction, attrs={"keepdims": 0}, inputs=[node.inputs[0], tokens], outputs=graph.outputs[-1:]
            )
    session = cpu.open_checked(model)
    ranges: dict[str, np.ndarray] = {}
    for done, example in enumerate(examples):
        show("Calibrating", done, len(examples))
        found = iter(cpu.run_checked(session, example).values())
        for node, lowest, highest in zip(nodes, found, found, strict=True):
            before = ranges.get(node.name, (lowest, highest))
            ranges[node.name] = np.stack([np.minimum(lowest, before[0]), np.maximum(highest, before[1])])
    if not all(np.isfinite(extent).all() for extent in ranges.values()):
        raise BertfuseError("the model gives NaN or infinity on the calibration examples")
    return ranges


def work_of(model: Model) -> dict[str, int]:
    """Each quantisable GEMM's multiplications for a token."""
    return {node.name: math.prod(ops.operands(node)["kernel"].shape) for node in quantisation.candidates(model.graph)}


class Guard:
    """Measures 1 - cosine to the float model on held-back examples: for each example and output, then the mean."""

    def __init__(self, model: Model, everything: quantisation.Quantisation, examples: Sequence[Arrays]) -> None:
        self._model, self._everything, self._examples = model, everything, examples
        self._names = list(everything.ranges)
        self._wanted = self._run([], len(examples))

    def _run(self, quantised: Sequence[str], count: int) -> list[np.ndarray]:
        model = self._model.copy()
        ranges = {name: self._everything.ranges[name] for name in quantised}
        quantisation.quantise(model.graph, replace(self._everything, ranges=ranges))
        session = cpu.open_checked(as_reference(model))
        results = (cpu.run_checked(session, example) for example in self._examples[:count])
        return [values.astype(np.float64).ravel() for result in results for values in result.values()]

    def loss(self, quantised: Sequence[str], count: int | None = None) -> float:
        found = self._run(quantised, count or len(self._examples))
        return float(np.mean([_loss(*pair) for pair in zip(found, self._wanted, strict=False)]))

    def ranking(self, show: Show) -> list[str]:
        """The GEMMs, those that do the most harm for their share of the work first."""
        tokens = np.cumsum([max(array.size for array in example.values()) for example in self._examples])
        count, work, harm = int(np.searchsorted(tokens, _RANKING_TOKENS)) + 1, work_of(self._model), {}
        for done, name in enumerate(self._names):
            show("Finding the layers that 8 bits harm most", done, len(self._names))
            harm[name] = self.loss([name], count) / work[name]
        return sorted(harm, key=lambda name: -harm[name])

    def choose(self, budget: float, show: Show) -> tuple[list[str], float]:
        """The GEMMs to keep in FP16, and the loss that remains."""
        if (loss := self.loss(self._names)) <= budget:
            return [], loss
        ranking = self.ranking(show)

        @functools.cache
        def loss_without(count: int) -> float:
            return self.loss(ranking[count:])

        count = bisect.bisect_left(range(len(ranking)), True, 1, key=lambda count: loss_without(count) <= budget)
        if count == len(ranking):
            raise BertfuseError(
                f"8 bits cannot meet --accuracy-budget {budget:g}: 1 - cosine is {loss:.2g} with every linear layer, "
                f"and {loss_without(count - 1):.2g} with only one. Raise the budget, or build with --fp16"
            )
        return ranking[:count], loss_without(count)


def _loss(found: np.ndarray, wanted: np.ndarray) -> float:
    """A lone logit has no direction, so it is set beside a constant 1."""
    if wanted.size == 1:
        found, wanted = np.append(found, 1), np.append(wanted, 1)
    lengths = np.linalg.norm(found) * np.linalg.norm(wanted)
    return (
        min(1 - float(found @ wanted / lengths), 1)
        if np.isfinite(lengths) and lengths
        else float(found.any() or wanted.any())
    )
