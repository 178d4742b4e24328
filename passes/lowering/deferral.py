"""Takes LayerNorm out of the kernels' way by folding it into the GEMMs on either side.

With n = (z - mean z) / deviation z, a reader of gamma * n + beta computes W' z / deviation z + b', where W' is
W * gamma with each row's mean taken away. As n ignores a shift of z, the GEMM that makes z is centred too: then
z's mean stays small, and one pass over it gives an accurate deviation.
"""

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import made_by
from pipeline.passes.ir.match import any_of, op
from pipeline.passes.ir.rewrite import feeding, require, rule
from pipeline.passes.lowering.folded_weights import FoldedWeights
from pipeline.passes.lowering.merging import absorbable
from pipeline.plugins import ops


def centred(values: np.ndarray, *shifts: np.ndarray) -> np.ndarray:
    values = sum(shifts, values)
    return values - values.mean(0)


def scaled(kernel: np.ndarray, gamma: np.ndarray) -> np.ndarray:
    product = kernel * gamma
    product -= product.mean(1, keepdims=True)
    return product


def shifted(bias: np.ndarray, kernel: np.ndarray, beta: np.ndarray) -> np.ndarray:
    return bias + kernel @ beta


def _is_normalised(tensor: gs.Tensor) -> bool:
    """A LayerNorm's output, or the token that pruning picked from one."""
    if (pool := made_by(tensor, ops.Pool)) and pool.attrs["mode"] == "first":
        tensor = pool.inputs[0]
    return made_by(tensor, ops.FinishNorm, ops.SkipLayerNorm, ops.EmbLayerNorm) is not None


@rule(op.SkipLayerNorm(op.FC().named("fc")).named("node"))
def defer(fc: gs.Node, node: gs.Node, y: gs.Variable, graph: gs.Graph, fold: FoldedWeights) -> gs.Node:
    require(absorbable(fc, graph), "the FC stands for itself")
    require(y.shape[-1] % 8 == 0, "the statistics after its rows would not be aligned")
    linear, norm = ops.operands(fc), ops.arguments(node)
    require(_is_normalised(norm["skip"]), "its skip may have a mean too large for one-pass statistics")
    skip, shifts = {"skip": norm["skip"]}, []
    if earlier := made_by(norm["skip"], ops.FinishNorm):
        before = ops.arguments(earlier)
        skip, shifts = (
            {"skip": before["x"], "skip_gamma": before["gamma"], "epsilon": before["epsilon"]},
            [before["beta"]],
        )
    own_norm = gs.Constant("own_norm", np.stack([norm["gamma"].values, norm["beta"].values]))
    weights = {"kernel": fold(centred, linear["kernel"]), "bias": fold(centred, linear["bias"], *shifts)}
    summing = ops.FCSkip(x=linear["x"], **weights, **skip, own_norm=own_norm)
    total = feeding(summing, f"{y.name}@sum", y.dtype, y.shape)
    finishing = ops.FinishNorm(x=total, gamma=norm["gamma"], beta=norm["beta"], epsilon=norm["epsilon"])
    summing.name, finishing.name = node.name, f"finish {node.name}"
    return finishing


@rule(any_of([ops.FC.name, ops.FCQKVToContext.name], op.FinishNorm().named("earlier")).named("node"))
def read_deferred(earlier: gs.Node, node: gs.Node, fold: FoldedWeights) -> gs.Node:
    given, norm = ops.arguments(node), ops.arguments(earlier)
    given["bias"] = fold(shifted, given["bias"], given["kernel"], norm["beta"])
    given |= {"x": norm["x"], "kernel": fold(scaled, given["kernel"], norm["gamma"]), "epsilon": norm["epsilon"]}
    return ops.NormFC(**given) if ops.is_plugin(node, ops.FC) else ops.FCQKVToContext(**{**given, "normalizes": 1})


def _only_unpacked(norm: gs.Node) -> bool:
    """Or read at the first token, which needs no pass over all the others."""
    readers = norm.outputs[0].outputs
    others = [node for node in readers if not ops.is_plugin(node, ops.Unpack)]
    return len(others) < len(readers) and all(
        ops.is_plugin(node, ops.Pool) and node.attrs["mode"] == "first" for node in others
    )


@rule(op.Pool(op.FinishNorm().named("norm")).named("pool"))
def finish_after_pooling(norm: gs.Node, pool: gs.Node, y: gs.Variable) -> gs.Node:
    require(_only_unpacked(norm), "all tokens are normalised anyway")
    picked = feeding(ops.Pool(**{**ops.arguments(pool), "x": norm.inputs[0]}), f"sum for {y.name}", y.dtype, y.shape)
    return ops.FinishNorm(**{**ops.arguments(norm), "x": picked, "layout": None})


@rule(op.Unpack(op.FinishNorm().named("norm")))
def finish_while_unpacking(norm: gs.Node) -> gs.Node:
    require(len(norm.outputs[0].outputs) == 1, "the packed tokens are read too")
    return ops.Unpack(**ops.arguments(norm))


# In two rounds, so that an FC before a norm is absorbed before it could be folded.
WRITERS, READERS = [defer], [read_deferred]
AFTER_PACKING = [finish_after_pooling, finish_while_unpacking]
