"""A residual sum and its LayerNorm become SkipLayerNorm."""

from typing import Any

import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import is_output
from pipeline.passes.ir.match import is_constant, op, var
from pipeline.passes.ir.rewrite import Declined, require, rule
from pipeline.passes.ir.weights import Ledger
from pipeline.passes.probing.probe import Probe
from pipeline.plugins import ops


def norm_arguments(norm: gs.Node, graph: gs.Graph, probe: Probe, ledger: Ledger) -> dict[str, Any]:
    """A LayerNormalization node's gamma, beta and epsilon, if our ops can stand in for it."""
    shape = probe.samples[0].shape(norm.inputs[0])
    require(norm.attrs.get("axis", -1) in (-1, len(shape) - 1), "it normalises more than the last axis")
    require(not any(t.outputs or is_output(graph, t) for t in norm.outputs[1:]), "its mean or deviation is used")
    gamma, *shifts = (tensor for tensor in norm.inputs[1:] if tensor.name)
    require(all(map(is_constant, [gamma, *shifts])), "its scale or shift is not constant")
    return {
        "gamma": ledger.vector(gamma, shape, "scale"),
        "beta": ledger.vector(shifts[0], shape, "shift") if shifts else ledger.zeros(shape[-1]),
        "epsilon": norm.attrs.get("epsilon", 1e-5),
    }


@rule(op.LayerNormalization(var("x") + var("skip")).named("norm"))
def skip_layer_norm(
    x: gs.Tensor, skip: gs.Tensor, norm: gs.Node, graph: gs.Graph, probe: Probe, ledger: Ledger
) -> gs.Node:
    require(all(s.shape(x) == s.shape(skip) for s in probe.samples), "one side of its residual sum is broadcast")
    require(not is_constant(x) and not is_constant(skip), "one side of its residual sum is a constant")
    skip, x = sorted((x, skip), key=probe.order)
    return ops.SkipLayerNorm(x=x, skip=skip, **norm_arguments(norm, graph, probe, ledger))


@rule(op.LayerNormalization())
def no_residual() -> gs.Node:
    raise Declined("it follows neither a residual sum nor the embeddings")


@rule(op.Sqrt(op.ReduceMean() + var("epsilon")))
def unknown_norm() -> gs.Node:
    raise Declined("it belongs to a norm that is not a LayerNorm over the last axis with a constant scale and shift")


RULES = [skip_layer_norm, no_residual, unknown_norm]
