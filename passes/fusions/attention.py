"""Self-attention, from its three projections to the merged heads, becomes one FC and QKVToContext.

B is the batch size, S the length, W the model's width, H the number of heads and D their size. A suffix gives a
tensor's layout: the layer reads x_bsw, multiplies q_bhsd by k_bhds to scores_bhss, and ends in context_bsw.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.fusions.scores import ScoreBias, read_masking, read_scale
from pipeline.passes.ir.graph import has_one_reader, is_output, is_read_only_by, made_by, producer, readers
from pipeline.passes.ir.match import op, var
from pipeline.passes.ir.rewrite import Declined, Replacement, feeding, require, rule
from pipeline.passes.ir.weights import Ledger
from pipeline.passes.probing.nodes import MOVES
from pipeline.passes.probing.paths import Path, close, longest_path_to
from pipeline.passes.probing.probe import Overrides, Probe, Sample, kept
from pipeline.passes.probing.thresholds import covering_samples
from pipeline.plugins import ops

_RESHAPES = frozenset({"Reshape", "Flatten", "Unsqueeze", "Squeeze"})
_ZERO = np.zeros((1, 1, 1, 1), np.float32)

# Views an operand of attention as [B, H, S, D], given B and S.
type AsHeads = Callable[[np.ndarray, int, int], np.ndarray]


def _from_bhsd(values: np.ndarray, batch: int, sequence: int) -> np.ndarray:
    """B and H may share an axis."""
    fits = values.ndim > 2 and values.shape[-2] == sequence and math.prod(values.shape[:-2]) % batch == 0
    require(fits, "its operands are not split into heads")
    return values.reshape(batch, -1, *values.shape[-2:])


def _from_bhds(values: np.ndarray, batch: int, sequence: int) -> np.ndarray:
    return _from_bhsd(values.swapaxes(-1, -2), batch, sequence)


@dataclass(frozen=True)
class Projection:
    """Q, K or V is `scale` times these columns of an FC's output."""

    fc: gs.Node
    columns: np.ndarray  # [H, D]
    scale: float


def _projection(probe: Probe, operand: gs.Tensor, as_heads: AsHeads) -> Projection:
    path = longest_path_to(probe, operand, MOVES | {"Mul", "Div"})
    fc = made_by(path.start, ops.FC)
    if fc is None or fc.attrs["activation"] != "none":
        node = producer(path.start)
        raise Declined(f"its Q, K or V comes from {node.op if node else 'an input'}, not from a linear layer")
    require(not probe.sources(*path.side_inputs), "its Q, K or V is scaled by an input")
    samples = covering_samples(probe, path.tensors)
    require(len(samples[0].shape(path.start)) == 3, "its input is not [batch, sequence, width]")
    noises_bsw = [probe.noise(sample.shape(path.start)) for sample in samples]
    results = [path.apply(sample, noise) for sample, noise in zip(samples, noises_bsw, strict=True)]

    def learn() -> tuple[np.ndarray, float]:
        batch, sequence, width = shape = noises_bsw[0].shape
        scale = float(path.apply(samples[0], np.ones(shape, np.float32)).flat[0])
        require(scale != 0 and math.isfinite(scale), "its Q, K or V is scaled by zero or infinity")
        numbered = path.apply(samples[0], np.tile(np.arange(width, dtype=np.float32), (batch, sequence, 1)))
        columns_hd = np.rint(as_heads(numbered, batch, sequence)[0, :, 0] / scale).astype(int).clip(0, width - 1)
        for noise_bsw, result in zip(noises_bsw, results, strict=True):
            actual_bhsd = as_heads(result, *noise_bsw.shape[:2]) / np.float32(scale)
            expected_bhsd = noise_bsw[:, :, columns_hd].transpose(0, 2, 1, 3)
            require(close(actual_bhsd, expected_bhsd), "its heads are not a plain split of each token")
        return columns_hd, scale

    (columns, scale), _ = probe.once(("projection", as_heads, *map(id, results)), lambda: (learn(), results))
    return Projection(fc, columns, scale)


def _merged_heads(
    probe: Probe, graph: gs.Graph, context: gs.Tensor, x_bsw: gs.Tensor, as_heads: AsHeads
) -> gs.Variable:
    """The tensor after attention in which each token has its heads side by side."""
    sample, chain = probe.samples[0], [context]
    while len(sample.shape(chain[-1])) != 3 or sample.shape(chain[-1])[:2] != sample.shape(x_bsw)[:2]:
        following = readers(chain[-1])
        moves = following and following[0].op in _RESHAPES | {"Transpose"} and has_one_reader(graph, chain[-1])
        require(moves, "its heads are read before they are merged")
        chain.append(following[0].outputs[0])
    for sample in covering_samples(probe, chain[1:]):
        noise, tokens = probe.noise(sample.shape(context)), sample.shape(x_bsw)[:2]
        expected_bsw = as_heads(noise, *tokens).transpose(0, 2, 1, 3).reshape(*tokens, -1)
        actual_bsw = sample.value(chain[-1], {context.name: noise})
        require(np.array_equal(actual_bsw, expected_bsw), "its heads are merged out of order")
    return chain[-1]


def _merge_weights(parts: list[Projection], role: str, ledger: Ledger) -> gs.Constant:
    def interleave(*weights: np.ndarray) -> np.ndarray:
        heads, size = parts[0].columns.shape
        merged = np.empty((heads, 3, size, *weights[0].shape[1:]), np.float32)
        for index, (part, values) in enumerate(zip(parts, weights, strict=True)):
            in_order = np.array_equal(part.columns.ravel(), np.arange(len(values)))
            merged[:, index] = values.reshape(heads, size, *values.shape[1:]) if in_order else values[part.columns]
        return merged.reshape(-1, *weights[0].shape[1:])

    sources = [ops.operands(part.fc)[role] for part in parts]
    order = b"".join(part.columns.tobytes() for part in parts)
    return ledger.derive(sources, "merge rows as [head, q/k/v, head size]", interleave, order)


def _fuse(
    parts: list[Projection],
    scale: float,
    to_softmax: Path,
    score_bias: ScoreBias,
    context_bsw: gs.Variable,
    probe: Probe,
    ledger: Ledger,
) -> Replacement:
    q, k, v = parts
    x_bsw, (heads, size) = q.fc.inputs[0], q.columns.shape
    require(all(part.fc.inputs[0] is x_bsw for part in parts), "its Q, K and V come from different tensors")
    require(all(part.columns.shape == (heads, size) for part in parts), "its Q, K and V differ in heads or head size")
    require(v.scale == 1, "its V is scaled")
    masking = read_masking(probe, to_softmax, x_bsw, heads, score_bias)
    table = masking.relative_bias

    bias = None
    if table is not None:
        bias = ledger.derive(
            _tables_in(to_softmax), "bias for each head and distance", lambda *_: table, table.tobytes()
        )
    fc = ops.FC(x=x_bsw, kernel=_merge_weights(parts, "kernel", ledger), bias=_merge_weights(parts, "bias", ledger))
    qkv = feeding(fc, f"{context_bsw.name}/qkv", np.float32, [None, None, 3 * heads * size])
    scale *= q.scale * k.scale
    return Replacement(
        context_bsw, ops.QKVToContext(qkv=qkv, mask=masking.mask, relative_bias=bias, num_heads=heads, scale=scale)
    )


def _tables_in(path: Path) -> list[gs.Constant]:
    seen, waiting = {}, list(path.side_inputs)
    while waiting:
        tensor = waiting.pop()
        if tensor.name not in seen and (node := producer(tensor)) is not None and node.op != "Shape":
            waiting += node.inputs
        seen[tensor.name] = tensor
    return [t for t in seen.values() if isinstance(t, gs.Constant) and t.values.dtype.kind == "f" and t.values.size > 1]


def _product_with_v(graph: gs.Graph, probabilities_bhss: gs.Variable) -> gs.Node:
    """On the way from the softmax there may be reshapes, and a guard that replaces NaN."""
    end, nodes = probabilities_bhss, []
    while passing := [node for node in readers(end) if node.op in _RESHAPES | {"Where"}]:
        node = passing[0]
        nodes += [node, *(each for each in readers(end) if each.op == "IsNaN")]
        require(is_read_only_by(graph, end, nodes), "its attention map is an output, or has another reader")
        if node.op == "Where":
            test = producer(node.inputs[0])
            is_guard = test is not None and test.op == "IsNaN" and test.inputs[0] is end and node.inputs[2] is end
            require(is_guard, "its attention map is changed after the softmax")
        end = node.outputs[0]
    require(has_one_reader(graph, end) and readers(end), "its attention map is an output, or has another reader")
    product = readers(end)[0]
    is_product = product.op == "MatMul" and product.inputs[0] is end
    require(is_product, f"its attention map goes to {product.op}, not a product with V")
    return product


@rule(op.Softmax(var("scores")).named("softmax"))
def written_out(
    scores: gs.Tensor, softmax: gs.Node, y: gs.Variable, graph: gs.Graph, probe: Probe, ledger: Ledger
) -> Replacement:
    path = longest_path_to(probe, scores, _RESHAPES | {"Add", "Sub", "Mul", "Div", "Where"})
    q_by_k = producer(path.start)
    if q_by_k is None or q_by_k.op != "MatMul":
        raise Declined("its input is not a scaled and masked product of Q and K")
    require(softmax.attrs.get("axis", -1) in (-1, len(probe.samples[0].shape(scores)) - 1), "it is not over the keys")
    require(not any(is_output(graph, node.outputs[0]) for node in [q_by_k, *path.nodes]), "its scores are an output")
    product = _product_with_v(graph, y)
    parts = [
        _projection(probe, q_by_k.inputs[0], _from_bhsd),
        _projection(probe, q_by_k.inputs[1], _from_bhds),
        _projection(probe, product.inputs[1], _from_bhsd),
    ]
    x_bsw, heads = parts[0].fc.inputs[0], len(parts[0].columns)
    # One number can stand for all scores unless the path reshapes them, which saves memory at the longest length.
    broadcasts = len(probe.samples[0].shape(scores)) == 4 and not any(node.op in _RESHAPES for node in path.nodes)

    def adjusted(sample: Sample, overrides: Overrides, level: float = 0) -> np.ndarray:
        batch, length = sample.shape(x_bsw)[:2]
        for tensor in (path.start, scores, product.inputs[0]):
            whole = math.prod(sample.shape(tensor)) == batch * heads * length**2 and sample.shape(tensor)[-1] == length
            require(whole, "its scores are not one for each head, query and key")
        shape = (1, 1, 1, 1) if broadcasts else sample.shape(path.start)
        data = probe.once(("level", shape, level), lambda: kept(np.full_like(probe.noise(shape), level)))
        scores_bhss = path.apply(sample, data, overrides)
        if broadcasts:
            return scores_bhss
        return probe.once(
            ("by head", id(scores_bhss)), lambda: (scores_bhss.reshape(batch, heads, length, length), scores_bhss)
        )[0]

    context_bsw = _merged_heads(probe, graph, product.outputs[0], x_bsw, _from_bhsd)
    return _fuse(parts, read_scale(probe, path, adjusted), path, adjusted, context_bsw, probe, ledger)


@rule(op.Attention(var("q"), var("k"), var("v")).named("node"))
def standard_op(
    q: gs.Tensor,
    k: gs.Tensor,
    v: gs.Tensor,
    node: gs.Node,
    y: gs.Variable,
    graph: gs.Graph,
    probe: Probe,
    ledger: Ledger,
) -> Replacement:
    require(not node.attrs.get("is_causal"), "it is causal")
    harmless = {"is_causal", "scale", "q_num_heads", "kv_num_heads", "qk_matmul_output_mode", "softmax_precision"}
    options = [name for name, value in node.attrs.items() if name not in harmless and value not in (0, -1)]
    options += [name for name, value in node.attrs.items() if "window" in name and value == 0]
    require(not options, f"it sets {', '.join(options)}")
    require(not any(tensor.name for tensor in node.inputs[4:]), "it has a cache of past keys")
    require(not any(t.outputs or is_output(graph, t) for t in node.outputs[1:]), "its attention map is an output")
    heads = node.attrs.get("q_num_heads", 0) if len(probe.samples[0].shape(q)) == 3 else 0
    require(not heads or node.attrs.get("kv_num_heads") == heads, "its Q, K and V differ in heads or head size")

    def from_bsw(values: np.ndarray, batch: int, sequence: int) -> np.ndarray:
        require(values.shape[:2] == (batch, sequence), "its operands are not split into heads")
        return values.reshape(batch, sequence, heads, -1).transpose(0, 2, 1, 3)

    as_heads = from_bsw if heads else _from_bhsd
    parts = [_projection(probe, operand, as_heads) for operand in (q, k, v)]
    masks = [tensor for tensor in node.inputs[3:4] if tensor.name]
    require(not any(map(probe.is_activation, masks)), "its mask depends on the model's own data")

    def score_bias(sample: Sample, overrides: Overrides) -> np.ndarray:
        if not masks:
            return _ZERO
        mask = sample.value(masks[0], overrides)
        require(mask.shape[-1] == sample.shape(parts[0].fc.inputs[0])[1], "its mask does not cover the keys")
        if mask.dtype != bool:
            return mask
        return probe.once(("score_bias", id(mask)), lambda: (kept(np.where(mask, _ZERO, -np.inf)), mask))[0]

    scale = node.attrs.get("scale", parts[0].columns.shape[1] ** -0.5)
    context_bsw = _merged_heads(probe, graph, y, parts[0].fc.inputs[0], as_heads)
    return _fuse(parts, scale, Path(y, y, [], masks), score_bias, context_bsw, probe, ledger)


RULES = [written_out, standard_op]
