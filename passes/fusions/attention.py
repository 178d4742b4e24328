"""Self-attention, from its three projections to the merged heads, becomes one FC and QKVToContext."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.fusions.scores import Additive, read_masking, read_scale
from pipeline.passes.ir.graph import has_one_reader, is_output, is_read_only_by, made_by, producer, readers
from pipeline.passes.ir.match import op, var
from pipeline.passes.ir.rewrite import Declined, Replacement, feeding, require, rule
from pipeline.passes.ir.weights import Ledger
from pipeline.passes.probing.paths import MOVES, Path, close, longest_path_to, mask_of
from pipeline.passes.probing.probe import Probe, Sample, kept
from pipeline.plugins import ops

_RESHAPES = frozenset({"Reshape", "Flatten", "Unsqueeze", "Squeeze"})
_ZERO = np.zeros((1, 1, 1, 1), np.float32)

# Brings an operand of the attention core to [batch, head, sequence, size], given batch and sequence.
Arrange = Callable[[np.ndarray, int, int], np.ndarray]


def _heads_first(values: np.ndarray, batch: int, sequence: int) -> np.ndarray:
    fits = values.ndim > 2 and values.shape[-2] == sequence and math.prod(values.shape[:-2]) % batch == 0
    require(fits, "its operands are not split into heads")
    return values.reshape(batch, -1, *values.shape[-2:])


def _transposed(values: np.ndarray, batch: int, sequence: int) -> np.ndarray:
    return _heads_first(values.swapaxes(-1, -2), batch, sequence)


@dataclass(frozen=True)
class Projection:
    """Q, K or V is `scale` times these columns [head, size] of an FC's output."""

    fc: gs.Node
    columns: np.ndarray
    scale: float


def _projection(probe: Probe, operand: gs.Tensor, arrange: Arrange) -> Projection:
    path = longest_path_to(probe, operand, MOVES | {"Mul", "Div"})
    fc = made_by(path.start, ops.FC)
    if fc is None or fc.attrs["activation"] != "none":
        maker = producer(path.start)
        raise Declined(f"its Q, K or V comes from {maker.op if maker else 'an input'}, not from a linear layer")
    require(not probe.sources(*path.plumbing), "its Q, K or V is scaled by an input")
    samples = probe.with_longest(operand)
    require(len(samples[0].shape(path.start)) == 3, "its input is not [batch, sequence, width]")
    fed = [probe.noise(sample.shape(path.start)) for sample in samples]
    results = [path.apply(sample, data) for sample, data in zip(samples, fed, strict=True)]

    def learn() -> tuple[np.ndarray, float]:
        batch, sequence, width = shape = fed[0].shape
        scale = float(path.apply(samples[0], np.ones(shape, np.float32)).flat[0])
        require(scale != 0 and math.isfinite(scale), "its Q, K or V is scaled to nothing")
        numbered = path.apply(samples[0], np.tile(np.arange(width, dtype=np.float32), (batch, sequence, 1)))
        columns = np.rint(arrange(numbered, batch, sequence)[0, :, 0] / scale).astype(int).clip(0, width - 1)
        for data, result in zip(fed, results, strict=True):
            wanted = data[:, :, columns].transpose(0, 2, 1, 3) * np.float32(scale)
            require(close(arrange(result, *data.shape[:2]), wanted), "its heads are not a plain split of each token")
        return columns, scale

    (columns, scale), _ = probe.once(("projection", arrange, *map(id, results)), lambda: (learn(), results))
    return Projection(fc, columns, scale)


def _merged_heads(probe: Probe, graph: gs.Graph, context: gs.Tensor, x: gs.Tensor, arrange: Arrange) -> gs.Variable:
    """The tensor after the core in which each token has its heads side by side."""
    end = context
    while len(probe.samples[0].shape(end)) != 3 or probe.samples[0].shape(end)[:2] != probe.samples[0].shape(x)[:2]:
        following = readers(end)
        moves = following and following[0].op in _RESHAPES | {"Transpose"} and has_one_reader(graph, end)
        require(moves, "its heads are read before they are merged")
        end = following[0].outputs[0]
    for sample in probe.samples:
        data, tokens = probe.noise(sample.shape(context)), sample.shape(x)[:2]
        wanted = arrange(data, *tokens).transpose(0, 2, 1, 3).reshape(*tokens, -1)
        require(np.array_equal(sample.value(end, {context.name: data}), wanted), "its heads are merged out of order")
    return end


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
    steering: Path,
    additive: Additive,
    end: gs.Variable,
    probe: Probe,
    ledger: Ledger,
) -> Replacement:
    q, k, v = parts
    x, (heads, size) = q.fc.inputs[0], q.columns.shape
    require(all(part.fc.inputs[0] is x for part in parts), "its Q, K and V come from different tensors")
    require(all(part.columns.shape == (heads, size) for part in parts), "its Q, K and V differ in heads or head size")
    require(v.scale == 1, "its V is scaled")
    masking = read_masking(probe, probe.with_longest(q.fc.outputs[0]), x, heads, mask_of(probe, steering), additive)
    table = masking.relative_bias

    bias = None
    if table is not None:
        bias = ledger.derive(_tables_in(steering), "bias for each head and distance", lambda *_: table, table.tobytes())
    fc = ops.FC(x=x, kernel=_merge_weights(parts, "kernel", ledger), bias=_merge_weights(parts, "bias", ledger))
    qkv = feeding(fc, f"{end.name}/qkv", np.float32, [None, None, 3 * heads * size])
    scale *= q.scale * k.scale
    return Replacement(
        end, ops.QKVToContext(qkv=qkv, mask=masking.mask, relative_bias=bias, num_heads=heads, scale=scale)
    )


def _tables_in(path: Path) -> list[gs.Constant]:
    seen, waiting = {}, list(path.plumbing)
    while waiting:
        tensor = waiting.pop()
        if tensor.name not in seen and (node := producer(tensor)) is not None and node.op != "Shape":
            waiting += node.inputs
        seen[tensor.name] = tensor
    return [t for t in seen.values() if isinstance(t, gs.Constant) and t.values.dtype.kind == "f" and t.values.size > 1]


def _mixing(probe: Probe, graph: gs.Graph, shares: gs.Variable) -> gs.Node:
    """The product of the softmax's result with V. On the way there may be reshapes, and a guard against NaN."""
    end, nodes = shares, []
    while passing := [node for node in readers(end) if node.op in _RESHAPES | {"Where"}]:
        nodes += [*passing[:1], *(node for node in readers(end) if node.op == "IsNaN")]
        require(is_read_only_by(graph, end, nodes), "its attention map is an output, or has another reader")
        end = passing[0].outputs[0]
    require(has_one_reader(graph, end) and readers(end), "its attention map is an output, or has another reader")
    product = readers(end)[0]
    require(product.op == "MatMul" and product.inputs[0] is end, f"it feeds {product.op}, not a product with V")
    for sample in probe.samples:
        data = probe.noise(sample.shape(shares))
        require(np.array_equal(sample.value(end, {shares.name: data}).ravel(), data.ravel()), "its result is altered")
    return product


@rule(op.Softmax(var("scores")).named("softmax"))
def written_out(
    scores: gs.Tensor, softmax: gs.Node, y: gs.Variable, graph: gs.Graph, probe: Probe, ledger: Ledger
) -> Replacement:
    path = longest_path_to(probe, scores, _RESHAPES | {"Add", "Sub", "Mul", "Div", "Where"})
    core = producer(path.start)
    if core is None or core.op != "MatMul":
        raise Declined("its input is not a scaled and masked product of Q and K")
    require(softmax.attrs.get("axis", -1) in (-1, len(probe.samples[0].shape(scores)) - 1), "it is not over the keys")
    require(not any(is_output(graph, node.outputs[0]) for node in [core, *path.nodes]), "its scores are an output")
    mixing = _mixing(probe, graph, y)
    parts = [
        _projection(probe, core.inputs[0], _heads_first),
        _projection(probe, core.inputs[1], _transposed),
        _projection(probe, mixing.inputs[1], _heads_first),
    ]
    x, heads = parts[0].fc.inputs[0], len(parts[0].columns)
    # One number can stand for all scores unless the path reshapes them, which saves memory at the longest length.
    broadcasts = len(probe.samples[0].shape(scores)) == 4 and not any(node.op in _RESHAPES for node in path.nodes)

    def adjusted(sample: Sample, given: Mapping[str, np.ndarray], level: float = 0) -> np.ndarray:
        batch, length = sample.shape(x)[:2]
        for tensor in (path.start, scores):
            whole = math.prod(sample.shape(tensor)) == batch * heads * length**2 and sample.shape(tensor)[-1] == length
            require(whole, "its scores are not one for each head, query and key")
        shape = (1, 1, 1, 1) if broadcasts else sample.shape(path.start)
        data = probe.once(("level", shape, level), lambda: kept(np.full_like(probe.noise(shape), level)))
        found = path.apply(sample, data, given)
        if broadcasts:
            return found
        return probe.once(("by head", id(found)), lambda: (found.reshape(batch, heads, length, length), found))[0]

    end = _merged_heads(probe, graph, mixing.outputs[0], x, _heads_first)
    return _fuse(parts, read_scale(probe, path, adjusted), path, adjusted, end, probe, ledger)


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

    def side_by_side(values: np.ndarray, batch: int, sequence: int) -> np.ndarray:
        require(values.shape[:2] == (batch, sequence), "its operands are not split into heads")
        return values.reshape(batch, sequence, heads, -1).transpose(0, 2, 1, 3)

    arrange = side_by_side if heads else _heads_first
    parts = [_projection(probe, operand, arrange) for operand in (q, k, v)]
    masks = [tensor for tensor in node.inputs[3:4] if tensor.name]
    require(not any(map(probe.is_activation, masks)), "its mask depends on the model's own data")

    def additive(sample: Sample, given: Mapping[str, np.ndarray]) -> np.ndarray:
        if not masks:
            return _ZERO
        found = sample.value(masks[0], given)
        require(found.shape[-1] == sample.shape(parts[0].fc.inputs[0])[1], "its mask does not cover the keys")
        if found.dtype != bool:
            return found
        return probe.once(("additive", id(found)), lambda: (kept(np.where(found, _ZERO, -np.inf)), found))[0]

    scale = node.attrs.get("scale", parts[0].columns.shape[1] ** -0.5)
    end = _merged_heads(probe, graph, y, parts[0].fc.inputs[0], arrange)
    return _fuse(parts, scale, Path(y, y, [], masks), additive, end, probe, ledger)


RULES = [written_out, standard_op]
