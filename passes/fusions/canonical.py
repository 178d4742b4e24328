"""Local spellings, brought to one form before anything is fused."""

import math

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import is_output, readers
from pipeline.passes.ir.match import Pattern, any_of, const, is_constant, number, op, scalar, var
from pipeline.passes.ir.rewrite import feeding, require, rule
from pipeline.passes.ir.weights import Ledger
from pipeline.passes.probing.nodes import MOVES
from pipeline.passes.probing.probe import Probe
from pipeline.passes.probing.thresholds import covering_samples, has_threshold

x = var("x")


@rule(any_of([*MOVES - {"Split"}, "Cast", "Concat", "Add", "Sub", "Mul", "Div", "Sqrt", "Neg"]).named("node"))
def fold_constants(node: gs.Node, y: gs.Variable, graph: gs.Graph, probe: Probe, ledger: Ledger) -> gs.Constant:
    require(all(map(is_constant, node.inputs)) and not is_output(graph, y), "it is not constant")
    sample = probe.samples[0]
    require(math.prod(sample.shape(y)) <= sum(tensor.values.size for tensor in node.inputs), "it would grow")
    if node.op == "Transpose":
        order = node.attrs.get("perm")
        return ledger.derive(node.inputs, "transpose", lambda values: values.transpose(order), str(order))
    return ledger.derive(node.inputs, node.op.lower(), lambda *_: sample.value(y), probe.producers[y.name].serialised)


@rule(any_of(["Cast", "CastLike", "Reshape", "Expand", "Flatten", "Concat"], x).named("node"))
def drop_no_op(x: gs.Tensor, node: gs.Node, y: gs.Variable, probe: Probe) -> gs.Tensor:
    require(all(sample.type(x) == sample.type(y) for sample in probe.samples), "it changes the shape or type")
    require(node.op in ("Cast", "CastLike") or not has_threshold(probe, node.inputs[1:]), "it may, at other sizes")
    require(node.op != "Concat" or all(map(is_constant, node.inputs[1:])), "what it appends may grow")
    probe.bypass(y, x)
    return x


@rule(op.Cast(op.Cast(x).named("inner")).named("outer"))
def skip_exact_cast(x: gs.Tensor, inner: gs.Node, outer: gs.Node, probe: Probe) -> gs.Node:
    before, between = (probe.samples[0].type(tensor).dtype for tensor in (x, inner.outputs[0]))
    require(before.kind == between.kind and np.can_cast(before, between), "the first cast may round")
    return gs.Node("Cast", attrs=dict(outer.attrs), inputs=[x])


@rule(op.Sum(var("a"), var("b")).named("node"))
def sum_as_add(a: gs.Tensor, b: gs.Tensor, node: gs.Node) -> gs.Node:
    require(len(node.inputs) == 2, "it has more than two terms")
    return gs.Node("Add", inputs=[a, b])


_exponential = op.Exp(x - op.ReduceMax(x).named("largest"))


@rule(_exponential / op.ReduceSum(_exponential).named("total"))
def softmax(x: gs.Tensor, largest: gs.Node, total: gs.Node, probe: Probe) -> gs.Node:
    require_last_axis(x, [largest, total], probe)
    return gs.Node("Softmax", attrs={"axis": -1}, inputs=[x])


def require_last_axis(x: gs.Tensor, reductions: list[gs.Node], probe: Probe) -> None:
    for sample in probe.samples:
        reduced = {sample.shape(node.outputs[0]) for node in reductions}
        require(reduced == {(*sample.shape(x)[:-1], 1)}, "it does not work along just the last axis")


def square_of(of: Pattern) -> Pattern:
    return op.Pow(of, number(2)) | of * of


def mean_of(of: Pattern) -> Pattern:
    return any_of(["ReduceMean", "GlobalAveragePool"], of)


_centred = x - mean_of(x).named("mean")
_variance = mean_of(square_of(_centred)).named("variance")
# Keras takes the centred values' squared mean, which is zero, from the variance.
_keras_variance = op.Max(_variance - square_of(mean_of(_centred).named("rest")), number(0))
_deviation = op.Sqrt((_variance | _keras_variance) + scalar("epsilon"))
_inverse = op.Reciprocal(_deviation) | number(1) / _deviation
_gain = _inverse * const("gamma")
_scaled = (_centred / _deviation | _centred * _inverse) * const("gamma") | _centred * _gain


def _layer_norm(
    x: gs.Tensor,
    mean: gs.Node,
    variance: gs.Node,
    rest: gs.Node | None,
    epsilon: gs.Constant,
    gamma: gs.Constant,
    beta: gs.Constant | None,
    probe: Probe,
    ledger: Ledger,
) -> gs.Node:
    require_last_axis(x, [mean, variance, rest or mean], probe)
    shape = probe.samples[0].shape(x)
    inputs = [x, ledger.vector(gamma, shape, "scale"), *([] if beta is None else [ledger.vector(beta, shape, "shift")])]
    return gs.Node("LayerNormalization", attrs={"axis": -1, "epsilon": float(epsilon.values.item())}, inputs=inputs)


_tensorflows = x * _gain + (const("beta") - mean_of(x).named("mean") * _gain)
layer_norm = rule(_scaled + const("beta") | _tensorflows)(_layer_norm)
# This also fits the start of a norm with a shift, so it runs once RULES have found all of those.
unshifted_layer_norm = rule(_scaled)(_layer_norm)


_negative = op.Less(x | op.Cast(x).named("cast"), number(0))


@rule(
    op.Gather(const("table"), op.Cast(_negative) * (x + scalar("rows")) + x * op.Cast(op.Not(_negative))).named("node")
)
def index_from_the_end(
    table: gs.Constant, x: gs.Tensor, rows: gs.Constant, cast: gs.Node | None, node: gs.Node, probe: Probe
) -> gs.Node:
    """Keras spells out what Gather does anyway with a negative index."""
    require(table.shape[:1] == (rows.values.item(),) and not node.attrs.get("axis"), "it adds another number")
    sample = probe.samples[0]
    require(sample.type(x) == sample.type(node.inputs[1]), "it changes the shape")
    require(cast is None or sample.type(cast.outputs[0]).dtype.kind == "f", "its cast may change the sign")
    return gs.Node("Gather", inputs=[table, x])


@rule(op.Shape(x))
def shape_from_inputs(x: gs.Tensor, y: gs.Variable, graph: gs.Graph, probe: Probe) -> gs.Node:
    """A tensor that fusion made needless must not be computed just for its shape."""
    require(x.inputs and not readers(x) and not is_output(graph, x) and probe.is_activation(x), "it is needed")
    samples = covering_samples(probe, [x, y])
    input_axes = {
        tuple(sample.shape(tensor)[axis] for sample in samples): (tensor, axis)
        for tensor in graph.inputs
        for axis in range(len(samples[0].shape(tensor)))
    }
    sizes = list(zip(*(sample.value(y).tolist() for sample in samples), strict=True))
    require(sizes and all(len(set(size)) == 1 or size in input_axes for size in sizes), "it is not the inputs' sizes")
    parts = []
    for index, size in enumerate(sizes):
        name = f"{y.name}@{index}"
        if len(set(size)) == 1:
            parts.append(gs.Constant(name, np.array(size[:1], np.int64)))
        else:
            tensor, axis = input_axes[size]
            parts.append(feeding(gs.Node("Shape", attrs={"start": axis, "end": axis + 1}, inputs=[tensor]), name))
    return gs.Node("Concat", attrs={"axis": 0}, inputs=parts)


RULES = [fold_constants, drop_no_op, skip_exact_cast, sum_as_add, softmax, layer_norm, index_from_the_end]
