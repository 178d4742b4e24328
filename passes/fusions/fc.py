"""A product with constant weights, its bias and its activation become FC."""

import math

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import has_one_reader, is_read_only_by, made_by
from pipeline.passes.ir.match import any_of, const, is_constant, is_scalar, number, op, var
from pipeline.passes.ir.rewrite import Declined, require, rule
from pipeline.passes.ir.weights import Ledger
from pipeline.passes.probing.paths import Path, longest_path_to
from pipeline.passes.probing.probe import Probe
from pipeline.plugins import ops

x = var("x")

_FAR = np.geomspace(12, 1e12, 200)  # a cube of the last still fits FP32
_POINTS = np.concatenate([np.linspace(-12, 12, 961), -_FAR, _FAR]).astype(np.float32)
_WIDE = _POINTS.astype(np.float64)
_CURVES = {
    "relu": np.maximum(_WIDE, 0),
    "tanh": np.tanh(_WIDE),
    "gelu": _WIDE / 2 * (1 + np.vectorize(math.erf)(_WIDE / math.sqrt(2))),
    "gelu_tanh": _WIDE / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_WIDE + 0.044715 * _WIDE**3))),
    "silu": _WIDE / 2 * (1 + np.tanh(_WIDE / 2)),
}
# The two GELUs differ by 4.7e-4. Constants that were rounded to FP16 move a curve by up to 6e-5.
_CURVE_TOLERANCE = 1e-4
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Neg")
_BENDS = ("Erf", "Tanh", "Sigmoid", "Swish", "Gelu", "Relu", "Max")


def is_scaled_gemm(node: gs.Node) -> bool:
    """Or one that transposes its data."""
    return any(node.attrs.get(name, value) != value for name, value in (("alpha", 1), ("beta", 1), ("transA", 0)))


def _kernel(weights: gs.Constant, transposed: bool, ledger: Ledger) -> gs.Constant:
    require(weights.values.ndim == 2 and weights.values.dtype == np.float32, "its weights are not an FP32 matrix")
    return weights if transposed else ledger.derive([weights], "transpose", np.transpose)


@rule(op.MatMul(x, const("weights")))
def matmul(x: gs.Tensor, weights: gs.Constant, probe: Probe, ledger: Ledger) -> gs.Node:
    require(not is_constant(x) and probe.samples[0].shape(x), "it has no data")
    kernel = _kernel(weights, False, ledger)
    return ops.FC(x=x, kernel=kernel, bias=ledger.zeros(kernel.shape[0]))


@rule(op.Gemm(x, const("weights")).named("node"))
def gemm(x: gs.Tensor, weights: gs.Constant, node: gs.Node, y: gs.Variable, probe: Probe, ledger: Ledger) -> gs.Node:
    plain = not is_scaled_gemm(node)
    biases = [tensor for tensor in node.inputs[2:] if tensor.name]
    require(plain and not is_constant(x) and all(map(is_constant, biases)), "it is not a plain linear layer")
    shape = probe.samples[0].shape(y)
    bias = ledger.vector(biases[0], shape, "bias") if biases else ledger.zeros(shape[-1])
    return ops.FC(x=x, kernel=_kernel(weights, node.attrs.get("transB", 0), ledger), bias=bias)


@rule(op.FC().named("fc") + const("bias"))
def add_bias(fc: gs.Node, bias: gs.Constant, graph: gs.Graph, probe: Probe, ledger: Ledger) -> gs.Node:
    arguments = ops.arguments(fc)
    require(arguments["activation"] == "none" and not ledger.origin(arguments["bias"]).sources, "it has a bias already")
    require(has_one_reader(graph, fc.outputs[0]), "the product has another reader")
    return ops.FC(**{**arguments, "bias": ledger.vector(bias, probe.samples[0].shape(fc.outputs[0]), "bias")})


def path_of_curve(y: gs.Tensor, probe: Probe) -> Path:
    return longest_path_to(probe, y, (*_ARITHMETIC, *_BENDS), branching=True)


def curve_of(path: Path, probe: Probe) -> str:
    """Which of FC's activations the path is, in any spelling, told by its values.

    Polynomials around a single bend cannot hide a clip or a spike between the points that are tried.
    """
    divisors = [node.inputs[1] for node in path.nodes if node.op in ("Div", "Pow")]
    bends = sum(node.op in _BENDS for node in path.nodes)
    require(bends == 1 and all(map(is_scalar, [*divisors, *path.side_inputs])), "it is not an activation that FC has")
    sample = probe.samples[0]
    require(sample.shape(path.end) == sample.shape(path.start), "it changes the shape")
    values = path.apply(sample, _POINTS).ravel()
    for name, curve in _CURVES.items():
        if (np.abs(values - curve) <= _CURVE_TOLERANCE + 1e-6 * np.abs(curve)).all():
            return name
    raise Declined("it is not an activation that FC has")


@rule(any_of(["Mul", "Div", "Add", "Relu", "Gelu", "Swish", "Tanh", "Max"]))
def activation(y: gs.Variable, graph: gs.Graph, probe: Probe) -> gs.Node:
    path = path_of_curve(y, probe)
    fc = made_by(path.start, ops.FC)
    if fc is None or fc.attrs["activation"] != "none":
        raise Declined("it is not a function of one FC's output")
    require(is_read_only_by(graph, path.start, path.nodes), "the FC's output has another reader")
    return ops.FC(**{**ops.arguments(fc), "activation": curve_of(path, probe)})


@rule(op.Log(op.FC().named("fc") + number(1)))
def log1p_relu(fc: gs.Node, y: gs.Variable, graph: gs.Graph, probe: Probe) -> gs.Node:
    require(fc.attrs["activation"] == "relu" and has_one_reader(graph, fc.outputs[0]), "it does not follow a ReLU")
    require(probe.samples[0].shape(y) == probe.samples[0].shape(fc.outputs[0]), "it changes the shape")
    return ops.FC(**{**ops.arguments(fc), "activation": "log1p_relu"})


RULES = [matmul, gemm, add_bias, activation, log1p_relu]
