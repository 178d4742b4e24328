"""Takes norms out of the kernels' way by folding them into the GEMMs on either side.

With n = (z - mean z) / deviation z, a reader of gamma * n + beta computes W' z / deviation z + b', where W' is
W * gamma with each row's mean taken away. As n ignores a shift of z, the GEMM that makes z is centred too: then
z's mean stays small, and one pass over it gives an accurate deviation. RMSNorm has no mean, and nothing is centred.

The writers here are a post-norm model's. streams.py has those of a pre-norm one.
"""

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import is_used_once, made_by
from pipeline.passes.ir.match import any_of, op, var
from pipeline.passes.ir.rewrite import Declined, feeding, require, rule
from pipeline.passes.lowering.folded_weights import FoldedWeights
from pipeline.passes.lowering.merging import absorbable
from pipeline.plugins import ops
from pipeline.plugins.ops.norms import Norm

# Folded weights must keep their precision in FP16, and stay within it.
_LEAST_SPREAD, _LARGEST_WEIGHT = 2.0**-14, 2.0**15


def centred(values: np.ndarray, *shifts: np.ndarray) -> np.ndarray:
    values = sum(shifts, values)
    return values - values.mean(0)


def scaled(kernel: np.ndarray, gamma: np.ndarray) -> np.ndarray:
    product = kernel * gamma
    product -= product.mean(1, keepdims=True)
    return product


def multiplied(kernel: np.ndarray, gamma: np.ndarray) -> np.ndarray:
    return kernel * gamma


def shifted(bias: np.ndarray, kernel: np.ndarray, beta: np.ndarray) -> np.ndarray:
    return bias + kernel @ beta


def _centring_norm(node: gs.Node | None) -> Norm | None:
    """The norm that gives the node's output, if there is one and it takes away the mean."""
    norm = Norm.of(node) if node is not None and ops.is_plugin(node) and ops.of(node).normalises else None
    return norm if norm and norm.centres else None


def _is_centred(tensor: gs.Tensor) -> bool:
    """Such a norm's output, or the token that pruning picked from one."""
    if (maker := made_by(tensor)) and ops.picks_token(maker):
        maker = made_by(maker.inputs[0])
    return _centring_norm(maker) is not None


def _deferred(tensor: gs.Tensor) -> tuple[gs.Tensor, Norm] | None:
    """The sum and the norm that give this tensor, if the sum comes with the statistics for a reader to apply it."""
    node = made_by(tensor, ops.FinishNorm)
    if node is None or (summing := made_by(node.inputs[0])) is None or not ops.of(summing).writes_statistics:
        return None
    return (node.inputs[0], Norm.of(node)) if summing.attrs["sum_norm"] == node.attrs["norm"] else None


@rule(op.Residual(op.FC().named("fc"), var("skip")))
def absorb_residual(fc: gs.Node, skip: gs.Tensor, y: gs.Variable, graph: gs.Graph, fold: FoldedWeights) -> gs.Node:
    require(absorbable(fc, graph), "the FC stands for itself")
    require(y.shape[-1] % 8 == 0, "the statistics after its rows would not be aligned")
    require(_is_centred(skip), "its skip may have a mean too large for one-pass statistics")
    if not is_used_once(graph, y) or (norm := _centring_norm(y.outputs[0])) is None:
        raise Declined("a reader of the sum would notice that it is centred")
    linear, skip_arguments, shifts = ops.operands(fc), {"skip": skip}, []
    if deferred := _deferred(skip):
        earlier_sum, earlier = deferred
        skip_arguments = {"skip": earlier_sum, "skip_gamma": earlier.gamma, **earlier.attributes}
        shifts = [earlier.beta]
    own_norm = gs.Constant("own_norm", np.stack([norm.gamma.values, norm.beta.values]))
    weights = {"kernel": fold(centred, linear["kernel"]), "bias": fold(centred, linear["bias"], *shifts)}
    return ops.FCSkip(x=linear["x"], **weights, **skip_arguments, own_norm=own_norm)


def _suits_fp16(kernel: np.ndarray) -> bool:
    sample = kernel[:: len(kernel) // 64 + 1]
    return max(-kernel.min(), kernel.max()) <= _LARGEST_WEIGHT and not 0 < np.abs(sample).mean() < _LEAST_SPREAD


@rule(any_of([ops.FC.name, ops.FCQKVToContext.name], var("x")).named("node"))
def absorb_norm(x: gs.Tensor, node: gs.Node, fold: FoldedWeights) -> gs.Node | None:
    if (deferred := _deferred(x)) is None:
        return None
    # Before its norm, one token of a stream may be thousands of times another. No one scale fits both in 8 bits.
    require(ops.eight_bits_of(node, "x") is None, "it reads the norm's output in 8 bits")
    (total, norm), arguments = deferred, ops.arguments(node)
    kernel = fold(scaled if norm.centres else multiplied, arguments["kernel"], norm.gamma)
    require(_suits_fp16(kernel.values), "times gamma, its weights would be too large or too small")
    arguments["bias"] = fold(shifted, arguments["bias"], arguments["kernel"], norm.beta)
    arguments |= {"x": total, "kernel": kernel, **norm.attributes}
    return ops.FCQKVToContext(**{**arguments, "normalizes": 1}) if ops.of(node).attends else ops.NormFC(**arguments)


def _only_unpacked(norm: gs.Node) -> bool:
    """Or read at one token, which needs no pass over all the others."""
    readers = norm.outputs[0].outputs
    others = [node for node in readers if not ops.is_plugin(node, ops.Unpack)]
    return len(others) < len(readers) and all(map(ops.picks_token, others))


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
WRITERS, READERS = [absorb_residual], [absorb_norm]
AFTER_PACKING = [finish_after_pooling, finish_while_unpacking]
