"""What rounding alone does to a model: the original is run with its values rounded, differently each time.

Some trained models have a few tokens at which the least rounding grows into a large error, whoever does the rounding.
Only the original's own nodes run here, so no fault in fusion, lowering or a kernel can enlarge the result.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.io import cpu
from pipeline.passes.ir.graph import producer, redirect, tidy, twin
from pipeline.passes.ir.model import Model
from pipeline.passes.ir.prepare import has_narrow_weights, lift_constants, widen
from pipeline.plugins.dtypes import EIGHT_BITS, FLOAT32, Arrays
from pipeline.validation.feeds import Feed

_DRAWS, _FP32_BITS = 16, 24
# FP32 loses its last bits in every long sum, which the narrower types make in FP32. INT8 is about as exact as FP8.
_SIGNIFICANT_BITS = {"fp16": 11, "bf16": 8, "fp32": _FP32_BITS - 2, **dict.fromkeys(EIGHT_BITS, 4)}
_SHIFT, _SPLITTER = "rounding: shift", "rounding: splitter"
_KEEP_A_MATRIX = ("Transpose", "Identity", "Cast", "DequantizeLinear", "QuantizeLinear")


def _is_matrix(tensor: gs.Tensor) -> bool:
    while (node := producer(tensor)) is not None and node.op in _KEEP_A_MATRIX:
        tensor = node.inputs[0]
    return (
        isinstance(tensor, gs.Constant)
        and len(tensor.shape) == 2
        and min(tensor.shape) > 1
        and tensor.dtype != np.float64
    )


def _is_linear(node: gs.Node) -> bool:
    return node.op in ("MatMul", "Gemm") and _is_matrix(node.inputs[1])


def _stored_tensors(graph: gs.Graph) -> list[gs.Tensor]:
    """Linear layers' weights, inputs and results, and the sums that those go into.

    Not positions, rotary angles, masks or attention's scores: an engine never has those in 16 bits.
    """
    found: dict[str, gs.Tensor] = {}
    for node in graph.nodes:
        if _is_linear(node):
            found |= {tensor.name: tensor for tensor in (*node.inputs[:2], node.outputs[0])}
        elif node.op == "Add" and any(tensor.name in found for tensor in node.inputs):
            found[node.outputs[0].name] = node.outputs[0]
    return list(found.values())


def _rounded(graph: gs.Graph, tensor: gs.Tensor, shift: gs.Variable, splitter: gs.Variable) -> gs.Variable:
    """By Veltkamp's splitting, which unlike a cast keeps FP32's range. A shift moves the values between the steps."""

    def add(op: str, label: str, *inputs: gs.Tensor) -> gs.Variable:
        graph.nodes.append(gs.Node(op, inputs=list(inputs), outputs=[result := twin(tensor, label)]))
        return result

    shifted = add("Mul", "shifted", tensor, shift)
    large = add("Mul", "large", shifted, splitter)
    leading_bits = add("Sub", "leading bits", large, add("Sub", "rest", large, shifted))
    return add("Div", "rounded", leading_bits, shift)


def _with_rounding(original: Model, only_operands: bool) -> Model:
    """A copy with two more inputs, which say how it rounds. In 8 bits, only linear layers read rounded values."""
    graph = (model := original.expanded()).graph
    lift_constants(graph)
    if has_narrow_weights(graph):
        widen(graph)
    tidy(graph)
    shift, splitter = (gs.Variable(name, FLOAT32, []) for name in (_SHIFT, _SPLITTER))
    linear = set(map(id, filter(_is_linear, graph.nodes)))
    for tensor in _stored_tensors(graph):
        readers = [node for node in tensor.outputs if id(node) in linear or not only_operands]
        redirect(tensor, _rounded(graph, tensor, shift, splitter), readers)
    graph.inputs += [shift, splitter]
    tidy(graph)
    return model


class Rounding:
    """Runs single rows of the test batches. Nothing is read or opened before the first is asked for."""

    def __init__(self, original: Callable[[], Model], precision: str, longest: int) -> None:
        """`longest` is the most tokens in a row."""
        self._original, self._precision, self._longest = original, precision, longest
        self._feed: Feed | None = None
        self._results: dict[tuple[int, bytes], Arrays] = {}

    @functools.cached_property
    def _session(self) -> cpu.InferenceSession:
        model = _with_rounding(self._original(), only_operands=self._precision in EIGHT_BITS)
        return cpu.open_checked(model, longest=self._longest)

    def _result(self, arrays: Arrays, draw: int) -> Arrays:
        """Draw 0 rounds nothing."""
        if (key := (draw, b"".join(array.tobytes() for array in arrays.values()))) not in self._results:
            dropped = _FP32_BITS - _SIGNIFICANT_BITS[self._precision]
            shift, splitter = (2 ** (draw / (_DRAWS + 1)), 2**dropped + 1) if draw else (1, 0)
            settings = {_SHIFT: np.array(shift, FLOAT32), _SPLITTER: np.array(splitter, FLOAT32)}
            self._results[key] = cpu.run_checked(self._session, {**arrays, **settings})
        return self._results[key]

    def draws(self, feed: Feed, output: str, row: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """One row of an output, as a batch of one: rounded in each of the ways, beside its exact values."""
        if feed is not self._feed:  # a batch's results are kept for its other outputs, and for the rows that it repeats
            self._feed, self._results = feed, {}
        arrays = feed.arrays
        batched = [each for each in self._session.get_inputs() if each.name in arrays and each.shape]
        if free := [each.name for each in batched if not isinstance(each.shape[0], int)]:
            arrays, row = {**arrays, **{name: arrays[name][[row]] for name in free}}, 0
        exact = self._result(arrays, 0)[output][[row]]
        for draw in range(1, _DRAWS + 1):
            yield self._result(arrays, draw)[output][[row]], exact
