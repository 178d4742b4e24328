"""Takes out the reshapes that simplifiers and TensorFlow put around a linear layer, so that it keeps the tokens' axes.

onnxsim and onnxslim turn a MatMul on [batch, sequence, width] into a Gemm on [batch * sequence, width]. Keras adds the
biases of Q, K and V after it has split them into heads. The tensors made here are new, so they need a new probe.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.fusions.fc import is_scaled_gemm
from pipeline.passes.ir.graph import has_one_reader
from pipeline.passes.ir.match import const, is_constant, op, var
from pipeline.passes.ir.rewrite import feeding, require, rule
from pipeline.passes.ir.weights import Ledger
from pipeline.passes.probing.probe import Probe
from pipeline.passes.probing.thresholds import has_threshold

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Erf", "Tanh", "Sigmoid", "Gelu", "Relu", "Max")


@dataclass(frozen=True)
class _Unflattened:
    tensor: gs.Tensor
    leading: tuple[tuple[int, ...], ...]  # in each sample, the axes that were flattened into rows


def _is_vector(tensor: gs.Tensor) -> bool:
    return is_constant(tensor) and tensor.values.ndim <= 1


def _is_linear(node: gs.Node) -> bool:
    if node.op not in ("MatMul", "Gemm") or len(node.inputs) < 2:
        return False
    weights, biases = node.inputs[1], [tensor for tensor in node.inputs[2:] if tensor.name]
    return (
        not is_scaled_gemm(node) and is_constant(weights) and len(weights.shape) == 2 and all(map(_is_vector, biases))
    )


class _Unflattener:
    def __init__(self, graph: gs.Graph, probe: Probe, ledger: Ledger) -> None:
        self._graph, self._probe, self._ledger = graph, probe, ledger
        self._twins: dict[str, _Unflattened] = {}  # by the name of the flat tensor
        self.products: dict[str, str] = {}

    def _add(self, kind: str, name: str, *inputs: gs.Tensor, attrs: dict | None = None) -> gs.Variable:
        self._graph.nodes.append(node := gs.Node(kind, attrs=attrs, inputs=list(inputs)))
        return feeding(node, name)

    def _shapes(self, tensor: gs.Tensor) -> list[tuple[int, ...]]:
        types = [sample.types.get(tensor.name) for sample in self._probe.samples]
        return [each.shape if each else () for each in types]

    def _before_flattening(self, node: gs.Node) -> _Unflattened | None:
        x, y = node.inputs[0], node.outputs[0]
        before, after = self._shapes(x), self._shapes(y)
        if len(before[0]) < 3 or before[0][1] == 1 or len({shape[1:] for shape in after}) > 1:
            return None
        if not self._probe.is_activation(x) or has_threshold(self._probe, [y]):
            return None
        if after == [(math.prod(shape[:-1]), *shape[-1:]) for shape in before]:
            return _Unflattened(x, tuple(shape[:-1] for shape in before))
        if after == [(math.prod(shape[:2]), math.prod(shape[2:])) for shape in before]:  # it also merges heads
            sizes = gs.Constant(f"{y.name}@sizes", np.array([0, 0, after[0][1]], np.int64))
            return _Unflattened(self._add("Reshape", f"{y.name}@tokens", x, sizes), tuple(s[:2] for s in before))
        return None

    def _product(self, node: gs.Node, x: gs.Tensor) -> gs.Tensor:
        weights, *biases = (tensor for tensor in node.inputs[1:] if tensor.name)
        if node.attrs.get("transB"):
            weights = self._ledger.derive([weights], "transpose", np.transpose)
        name = node.outputs[0].name
        product = self._add("MatMul", self.products.setdefault(name, f"{name}@product"), x, weights)
        return self._add("Add", f"{name}@tokens", product, biases[0]) if biases else product

    def _repeat(self, node: gs.Node) -> _Unflattened | None:
        """The node again, on the tokens' own axes."""
        twins = [self._twins[tensor.name] for tensor in node.inputs if tensor.name in self._twins]
        if _is_linear(node) and node.inputs[0].name in self._twins:
            result = self._product(node, twins[0].tensor)
        elif (
            node.op in _ELEMENTWISE
            and len({twin.leading for twin in twins}) == 1
            and all(tensor.name in self._twins or _is_vector(tensor) for tensor in node.inputs)
        ):
            inputs = [self._twins[t.name].tensor if t.name in self._twins else t for t in node.inputs]
            result = self._add(node.op, f"{node.outputs[0].name}@tokens", *inputs, attrs=dict(node.attrs))
        else:
            return None
        return _Unflattened(result, twins[0].leading)

    def _copies_no_axis(self, reshape: gs.Node) -> bool:
        sizes = [sample.small_values.get(reshape.inputs[1].name) for sample in self._probe.samples]
        return all(each is not None and each.all() for each in sizes) and not has_threshold(
            self._probe, reshape.outputs
        )

    def visit(self, node: gs.Node) -> None:
        if not node.inputs or not node.outputs:
            return
        y = node.outputs[0]
        if node.op == "Reshape" and node.inputs[0].name in self._twins:
            if self._copies_no_axis(node):
                node.inputs[0] = self._twins[node.inputs[0].name].tensor
        elif node.op in ("Reshape", "Flatten"):
            if any(map(_is_linear, y.outputs)) and (twin := self._before_flattening(node)):
                self._twins[y.name] = twin
        elif len(self._shapes(y)[0]) == 2 and (twin := self._repeat(node)):
            self._twins[y.name] = twin
            node.op, node.attrs, node.inputs = "Flatten", {"axis": -1}, [twin.tensor]  # for any reader that is left


def unflatten_rows(graph: gs.Graph, probe: Probe, ledger: Ledger) -> dict[str, str]:
    """Returns the new name of each product that was moved."""
    unflattener = _Unflattener(graph, probe, ledger)
    for node in list(graph.nodes):
        unflattener.visit(node)
    return unflattener.products


@rule(op.Reshape(op.MatMul(var("x"), const("weights")).named("product")).named("split") + const("bias"))
def bias_before_split(
    product: gs.Node, split: gs.Node, bias: gs.Constant, y: gs.Variable, graph: gs.Graph, probe: Probe, ledger: Ledger
) -> gs.Node:
    linear, heads = product.outputs[0], split.outputs[0]
    for sample in probe.samples:
        fits = sample.shape(y) == sample.shape(heads) == (*sample.shape(linear)[:-1], *bias.shape)
        require(fits and bias.values.ndim == 2, "it is not one bias for each column")
    require(has_one_reader(graph, linear) and has_one_reader(graph, heads), "the product has another reader")
    biased = gs.Node("Add", inputs=[linear, ledger.derive([bias], "flatten", np.ravel)])
    return gs.Node("Reshape", attrs=dict(split.attrs), inputs=[feeding(biased, f"{y.name}@biased"), split.inputs[1]])
