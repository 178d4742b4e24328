"""Norms: RMSNorm in any spelling, a residual sum with its norm as SkipLayerNorm, and each of the two on its own."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.fusions.canonical import mean_of, require_last_axis, square_of
from pipeline.passes.ir.graph import has_one_reader, is_output, made_by
from pipeline.passes.ir.match import Bindings, Pattern, any_of, const, is_constant, number, op, scalar, var
from pipeline.passes.ir.rewrite import Declined, feeding, require, rule
from pipeline.passes.ir.weights import Ledger
from pipeline.passes.probing.probe import Probe
from pipeline.plugins import ops
from pipeline.plugins.ops.norms import Norm

x = var("x")
_floored = mean_of(square_of(x)).named("mean") + scalar("epsilon")
_inverse = op.Reciprocal(op.Sqrt(_floored)) | number(1) / op.Sqrt(_floored) | op.Pow(_floored, number(-0.5))
_RMS_NORM = (x * _inverse | x / op.Sqrt(_floored)) * const("gamma") | op.RMSNormalization(x, const("gamma")).named("op")


@dataclass(frozen=True)
class RmsNorm:
    x: gs.Tensor
    gamma: gs.Constant  # a vector along the last axis
    epsilon: float


def _require_axis_is_last(norm: gs.Node, shape: tuple[int, ...]) -> None:
    require(norm.attrs.get("axis", -1) in (-1, len(shape) - 1), "it normalises more than the last axis")


def _rms_norm(bound: Bindings, probe: Probe, ledger: Ledger) -> RmsNorm:
    dtype, shape = probe.samples[0].type(bound["x"])
    require(dtype == np.float32 and shape, "its input is not FP32")
    if "op" in bound:
        _require_axis_is_last(bound["op"], shape)
        epsilon = bound["op"].attrs.get("epsilon", 1e-5)
    else:
        require_last_axis(bound["x"], [bound["mean"]], probe)
        require(bound["epsilon"].values.ndim <= len(shape), "it changes the shape")
        epsilon = float(bound["epsilon"].values.item())
    return RmsNorm(bound["x"], ledger.vector(bound["gamma"], shape, "scale"), epsilon)


def rms_norm_before(y: gs.Tensor, probe: Probe, ledger: Ledger) -> RmsNorm | None:
    """The RMSNorm in standard nodes that writes this tensor, if there is one."""
    return next((_rms_norm(bound, probe, ledger) for bound in _RMS_NORM.fits(y, {})), None)


def _require_tokens(x: gs.Tensor, probe: Probe) -> None:
    require(probe.sources(x), "its input is a constant")
    require(len(probe.samples[0].shape(x)) in (2, 3), "it normalises each head of an attention that is not fused")


@rule(_RMS_NORM)
def rms_norm(y: gs.Variable, probe: Probe, ledger: Ledger) -> gs.Node | None:
    if (norm := rms_norm_before(y, probe, ledger)) is None:
        return None
    _require_tokens(norm.x, probe)
    beta = ledger.zeros(norm.gamma.shape[0])
    return ops.FinishNorm(x=norm.x, gamma=norm.gamma, beta=beta, norm="rms", epsilon=norm.epsilon)


def norm_of(pattern: Pattern) -> Pattern:
    """A norm of either kind, once `rms_norm` has run. It binds `norm`."""
    return any_of(["LayerNormalization", "FinishNorm"], pattern).named("norm")


def norm_arguments(norm: gs.Node, graph: gs.Graph, probe: Probe, ledger: Ledger) -> dict[str, Any]:
    """A norm's kind, gamma, beta and epsilon, if our ops can stand in for it."""
    if ops.is_plugin(norm):
        return Norm.of(norm).arguments
    shape = probe.samples[0].shape(norm.inputs[0])
    _require_axis_is_last(norm, shape)
    require(not any(t.outputs or is_output(graph, t) for t in norm.outputs[1:]), "its mean or deviation is used")
    gamma, *shifts = (tensor for tensor in norm.inputs[1:] if tensor.name)
    require(all(map(is_constant, [gamma, *shifts])), "its scale or shift is not constant")
    return {
        "gamma": ledger.vector(gamma, shape, "scale"),
        "beta": ledger.vector(shifts[0], shape, "shift") if shifts else ledger.zeros(shape[-1]),
        "epsilon": norm.attrs.get("epsilon", 1e-5),
    }


def _sides(x: gs.Tensor, skip: gs.Tensor, probe: Probe) -> dict[str, gs.Tensor]:
    require(all(s.shape(x) == s.shape(skip) for s in probe.samples), "one side of its residual sum is broadcast")
    require(not is_constant(x) and not is_constant(skip), "one side of its residual sum is a constant")
    skip, x = sorted((x, skip), key=probe.order)
    return {"x": x, "skip": skip}


@rule(norm_of(x + var("skip")))
def skip_layer_norm(
    x: gs.Tensor, skip: gs.Tensor, norm: gs.Node, graph: gs.Graph, probe: Probe, ledger: Ledger
) -> gs.Node | None:
    if not has_one_reader(graph, norm.inputs[0]):  # pre-norm: the sum goes on to the next block
        return None
    arguments = norm_arguments(norm, graph, probe, ledger)
    return ops.SkipLayerNorm(**_sides(x, skip, probe), **arguments)


@rule(op.LayerNormalization(x).named("norm"))
def layer_norm_alone(x: gs.Tensor, norm: gs.Node, graph: gs.Graph, probe: Probe, ledger: Ledger) -> gs.Node:
    arguments = norm_arguments(norm, graph, probe, ledger)
    _require_tokens(x, probe)
    return ops.FinishNorm(x=x, **arguments)


@rule(op.Sqrt(op.ReduceMean() + var("epsilon")))
def unknown_norm() -> gs.Node:
    raise Declined("it belongs to a norm that is not a LayerNorm or RMSNorm of each token, with a constant scale")


@rule(x + var("skip"))
def residual(x: gs.Tensor, skip: gs.Tensor, probe: Probe) -> gs.Node:
    sides = _sides(x, skip, probe)
    is_block = made_by(sides["x"], ops.FC, ops.FinishNorm) and probe.is_activation(sides["skip"])
    require(is_block and len(probe.samples[0].shape(x)) == 3, "it does not add a block's output to the tokens")
    return ops.Residual(**sides)


@rule(op.Residual(op.FC().named("later"), op.FC().named("earlier")).named("blocks") + var("skip"))
def parallel_blocks(
    later: gs.Node, earlier: gs.Node, blocks: gs.Node, skip: gs.Tensor, y: gs.Variable, graph: gs.Graph, probe: Probe
) -> gs.Node:
    """Two blocks whose sum is added to the tokens are added one after the other, so that each GEMM can do its own."""
    total = blocks.outputs[0]
    require(has_one_reader(graph, total) and _sides(total, skip, probe)["skip"] is skip, "it is not a residual")
    first = ops.Residual(x=earlier.outputs[0], skip=skip)
    shape = [None, None, probe.samples[0].shape(y)[-1]]
    return ops.Residual(x=later.outputs[0], skip=feeding(first, f"{y.name}/first", np.float32, shape))


# Each needs the ones before it to have finished.
RMS_RULES = [rms_norm]
RULES = [skip_layer_norm, layer_norm_alone, unknown_norm]
RESIDUAL_RULES = [residual, parallel_blocks]
