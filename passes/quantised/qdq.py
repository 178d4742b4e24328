"""Takes QuantizeLinear and DequantizeLinear out of a graph: weights keep their rounding, activations lose theirs."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnx
import onnx_graphsurgeon as gs

from pipeline.passes.fusions.canonical import drop_no_op, fold_constants
from pipeline.passes.ir.graph import producer
from pipeline.passes.ir.match import any_of, const, is_constant, op, var
from pipeline.passes.ir.prepare import drop_identities
from pipeline.passes.ir.rewrite import Declined, require, rewrite, rule
from pipeline.passes.ir.weights import Ledger
from pipeline.passes.probing.nodes import MOVES
from pipeline.passes.probing.probe import Probe
from pipeline.plugins.dtypes import FLOAT32, dtype_of

Range = tuple[float, float]
PRODUCTS = ("MatMul", "Gemm")
_SIGNED = (*PRODUCTS, "Conv", "LayerNormalization")  # their results have both signs, unless a ReLU follows


@dataclass(frozen=True)
class Quantiser:
    """A scale and a zero point, and how they spread over a tensor."""

    scale: np.ndarray
    zero: np.ndarray  # in the quantised type
    axis: int
    block: int

    @staticmethod
    def of(node: gs.Node, dtype: np.dtype | None = None) -> "Quantiser":
        """`dtype` is the quantised type, for a DequantizeLinear node that has no zero point to tell it."""
        parameters = [tensor for tensor in node.inputs[1:] if tensor.name]
        require(parameters and all(map(is_constant, parameters)), "its scale is not constant")
        scale = parameters[0].values
        require(scale.dtype == FLOAT32 and np.isfinite(scale).all() and (scale > 0).all(), "its scale is unusable")
        if dtype is None:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(node.attrs.get("output_dtype") or onnx.TensorProto.UINT8)
        zero = parameters[1].values if parameters[1:] else np.zeros(scale.shape, dtype)
        require(zero.size == scale.size > 0, "its zero point does not fit its scale")
        return Quantiser(scale, zero.reshape(scale.shape), node.attrs.get("axis", 1), node.attrs.get("block_size", 0))

    @property
    def key(self) -> tuple:
        layout = (self.scale.shape, self.axis, self.block) if self.scale.size > 1 else None
        return self.scale.tobytes(), self.zero.tobytes(), self.zero.dtype, layout

    @property
    def ends(self) -> Range:
        """Of the quantised type."""
        info = ml_dtypes.iinfo if "int" in self.zero.dtype.name else ml_dtypes.finfo
        return float(info(self.zero.dtype).min), float(info(self.zero.dtype).max)

    @property
    def range(self) -> Range:
        lowest, highest = ((end - self.zero.astype(np.float64)) * self.scale for end in self.ends)
        return float(lowest.min()), float(highest.max())

    def _spread(self, shape: tuple[int, ...]) -> list[np.ndarray]:
        """The scale and the zero point, to broadcast over a tensor."""
        both = [self.scale, self.zero.astype(FLOAT32)]
        if self.scale.size == 1:
            return [each.reshape(()) for each in both]
        require(-len(shape) <= self.axis < len(shape) and self.block >= 0, "it has no such axis")
        axis, length = self.axis % len(shape), shape[self.axis]
        if not self.block:
            require(self.scale.shape == (length,), "it has not one scale for each channel")
            return [each.reshape(-1, *[1] * (len(shape) - axis - 1)) for each in both]
        blocks = (*shape[:axis], -(-length // self.block), *shape[axis + 1 :])
        require(self.scale.shape == blocks, "it has not one scale for each block")
        return [each.take(np.arange(length) // self.block, axis) for each in both]

    def quantise(self, values: np.ndarray) -> np.ndarray:
        scale, zero = self._spread(values.shape)
        steps = np.rint(values / scale) if "int" in self.zero.dtype.name else values / scale
        return np.asarray(np.clip(steps + zero, *self.ends)).astype(self.zero.dtype)

    def dequantise(self, values: np.ndarray) -> np.ndarray:
        scale, zero = self._spread(values.shape)
        with np.errstate(over="ignore"):  # a mask's fill may round past the lowest float
            return np.asarray((values.astype(FLOAT32) - zero) * scale)


@rule(op.DequantizeLinear(const("weights") | op.QuantizeLinear(const("weights")).named("first")).named("node"))
def dequantise_weights(weights: gs.Constant, first: gs.Node | None, node: gs.Node, ledger: Ledger) -> gs.Constant:
    if first is None:
        quantiser = Quantiser.of(node, dtype_of(weights))
        return ledger.derive([weights], "dequantise", quantiser.dequantise, quantiser.key)
    quantiser = _shared_quantiser(first, node)
    return ledger.derive(
        [weights], "quantise, dequantise", lambda v: quantiser.dequantise(quantiser.quantise(v)), quantiser.key
    )


@rule(any_of(PRODUCTS, var("x") * const("gains"), const("weights")).named("node"))
def fold_smoothing(
    x: gs.Tensor, gains: gs.Constant, weights: gs.Constant, node: gs.Node, probe: Probe, ledger: Ledger
) -> gs.Node:
    """SmoothQuant gives Q, K and V each a scaled input. The new product has no range: that was the scaled input's."""
    shape, axis = probe.samples[0].shape(x), int(bool(node.attrs.get("transB")))
    fits = len(weights.shape) == 2 and shape[-1:] == (weights.shape[axis],) and not node.attrs.get("transA")
    require(fits and gains.values.size > 1, "it does not scale each channel")
    sources = [weights, ledger.vector(gains, shape, "gain")]
    scaled = ledger.derive(sources, "scale input channels", lambda w, g: w * np.expand_dims(g, 1 - axis), axis)
    return gs.Node(node.op, attrs=dict(node.attrs), inputs=[x, scaled, *node.inputs[2:]])


def _shared_quantiser(first: gs.Node | None, second: gs.Node) -> Quantiser:
    if first is None or (first.op, second.op) != ("QuantizeLinear", "DequantizeLinear"):
        raise Declined("it is not a pair")
    quantiser = Quantiser.of(first)
    require(Quantiser.of(second, quantiser.zero.dtype).key == quantiser.key, "the pair changes the scale")
    return quantiser


@dataclass(frozen=True)
class Stripped:
    dropped: int = 0  # pairs on activations
    ranges: dict[str, Range] = field(default_factory=dict)  # of each product's first input, by its output's name


def _drop_pairs(graph: gs.Graph) -> tuple[int, list[tuple[gs.Node, Range]]]:
    """Returns their number, and the products whose first input they clamped."""
    ranges: dict[str, Range] = {}
    signed: set[str] = set()
    products, dropped = [], 0
    for node in [node for node in graph.nodes if node.inputs]:
        x, outputs = node.inputs[0], [tensor.name for tensor in node.outputs]
        try:
            lowest, highest = _shared_quantiser(producer(x), node).range
        except Declined:
            if x.name in ranges and node.op in PRODUCTS:
                products.append((node, ranges[x.name]))
            if x.name in ranges and node.op in MOVES:
                ranges |= dict.fromkeys(outputs, ranges[x.name])
            if node.op in _SIGNED or (node.op in MOVES | {"Add"} and any(t.name in signed for t in node.inputs)):
                signed.update(outputs)
            continue
        x = x.inputs[0].inputs[0]
        # onnxruntime's quantiser deletes a ReLU, and leaves its work to a range that starts at zero.
        node.op, node.attrs, node.inputs = "Relu" if lowest == 0 and x.name in signed else "Identity", {}, [x]
        before = ranges.get(x.name, (lowest, highest))
        ranges[outputs[0]] = max(lowest, before[0]), min(highest, before[1])
        signed.update(outputs if lowest < 0 and x.name in signed else ())
        dropped += 1
    drop_identities(graph)
    return dropped, products


def strip(graph: gs.Graph, ledger: Ledger) -> Stripped:
    """Of a prepared graph. What is neither a weight nor a pair with one constant scale stays, and computes the same."""
    if not any(node.op == "DequantizeLinear" for node in graph.nodes):
        return Stripped()
    probe = Probe(graph)
    rewrite(graph, [fold_constants, drop_no_op, dequantise_weights], probe=probe, ledger=ledger)
    dropped, products = _drop_pairs(graph)
    rewrite(graph, [fold_smoothing], probe=probe, ledger=ledger)
    return Stripped(dropped, {node.outputs[0].name: learned for node, learned in products if node.outputs})
