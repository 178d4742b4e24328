"""Keeps residuals and norms apart while lowering arranges them, so that each rule deals with one or the other."""

import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import is_used_once
from pipeline.passes.ir.match import op
from pipeline.passes.ir.rewrite import feeding, require, rule
from pipeline.plugins import ops
from pipeline.plugins.ops.norms import Norm


@rule(op.SkipLayerNorm().named("node"))
def separate(node: gs.Node, y: gs.Variable) -> gs.Node:
    """The residual keeps the name: calibration caches know the GEMM that absorbs it by that."""
    residual = ops.Residual(**ops.operands_holding(node, ops.Holds.DATA))
    total = feeding(residual, f"{y.name}@sum", y.dtype, y.shape)
    norm = ops.FinishNorm(x=total, **Norm.of(node).arguments)
    residual.name, norm.name = node.name, f"finish {node.name}"
    return norm


@rule(op.FinishNorm(op.Residual().named("residual")).named("norm"))
def rejoin(residual: gs.Node, norm: gs.Node, graph: gs.Graph) -> gs.Node:
    """A residual that no GEMM took shares its norm's kernel."""
    require(is_used_once(graph, residual.outputs[0]), "the sum has other readers")
    node = ops.SkipLayerNorm(**ops.operands(residual), **Norm.of(norm).arguments)
    node.name = residual.name
    return node


SEPARATE, REJOIN = [separate], [rejoin]
