"""Self-attention, from its three projections to the merged heads, becomes one FC and QKVToContext.

B is the batch size, S the length, W the model's width, H the number of heads and D their size. A suffix gives a
tensor's layout: the layer reads x_bsw, multiplies q_bhsd by k_bhds to scores_bhss, and ends in context_bsw.

It is read in stages: projections.py and rotary.py for each of Q, K and V, then position_terms.py and scores.py.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.fusions.position_terms import position_operands, split_sum
from pipeline.passes.fusions.projections import AsHeads, Projection, from_bhds, from_bhsd, read_projection
from pipeline.passes.fusions.scores import NOT_SQUARE, Masking, Scores, read_masking, read_scale
from pipeline.passes.ir.graph import constants_behind, has_one_reader, is_output, is_read_only_by, producer, readers
from pipeline.passes.ir.match import op, var
from pipeline.passes.ir.rewrite import Replacement, feeding, require, rule
from pipeline.passes.ir.weights import Ledger
from pipeline.passes.probing.nodes import RESHAPES
from pipeline.passes.probing.paths import Path, close, longest_path_to
from pipeline.passes.probing.probe import Probe
from pipeline.passes.probing.thresholds import covering_samples
from pipeline.plugins import ops

_UNEVEN = "its Q, K and V differ in heads or head size"


def _merged_heads(
    probe: Probe, graph: gs.Graph, context: gs.Tensor, x_bsw: gs.Tensor, as_heads: AsHeads
) -> gs.Variable:
    """The tensor after attention in which each token has its heads side by side."""
    sample, chain = probe.samples[0], [context]
    while len(sample.shape(chain[-1])) != 3 or sample.shape(chain[-1])[:2] != sample.shape(x_bsw)[:2]:
        following = readers(chain[-1])
        moves = following and following[0].op in RESHAPES | {"Transpose"} and has_one_reader(graph, chain[-1])
        require(moves, "its heads are read before they are merged")
        chain.append(following[0].outputs[0])
    for sample in covering_samples(probe, chain[1:]):
        noise, tokens = probe.noise(sample.shape(context)), sample.shape(x_bsw)[:2]
        expected_bsw = as_heads(noise, *tokens).transpose(0, 2, 1, 3).reshape(*tokens, -1)
        actual_bsw = sample.value(chain[-1], {context.name: noise})
        require(np.array_equal(actual_bsw, expected_bsw), "its heads are merged out of order")
    return chain[-1]


def _grouped(q: Projection, k: Projection, v: Projection) -> list[Projection]:
    """With each key and value head once, where neighbouring query heads share one."""
    (heads, size), given = q.columns.shape, len(k.columns)
    require(k.columns.shape == v.columns.shape == (given, size) and heads % given == 0, _UNEVEN)

    def repeats(count: int) -> bool:
        return all(np.array_equal(part.columns, part.columns[::count].repeat(count, 0)) for part in (k, v))

    count = next(count for count in range(given, 0, -1) if repeats(count))
    return [q, *(replace(part, columns=part.columns[::count]) for part in (k, v))]


def _merge_weights(parts: list[Projection], role: str, ledger: Ledger) -> gs.Constant:
    def interleave(*weights: np.ndarray) -> np.ndarray:
        rows = [part.columns.ravel() for part in parts]
        q, k, v = (w if np.array_equal(r, np.arange(len(w))) else w[r] for r, w in zip(rows, weights, strict=True))
        return ops.attention.projection_rows(q, k, v, parts[0].columns.shape[1])

    sources = [ops.operands(part.fc)[role] for part in parts]
    order = tuple((part.columns.shape, part.columns.tobytes()) for part in parts)
    layout = "head, q/k/v" if len(parts[0].columns) == len(parts[1].columns) else "key head, its queries/k/v"
    pairs = ", with rotated pairs side by side" * bool(parts[0].rotation)
    return ledger.derive(sources, f"merge rows as [{layout}, head size]{pairs}", interleave, order)


def _head_norms(q: Projection, k: Projection, ledger: Ledger) -> dict[str, Any]:
    if q.norm is None or k.norm is None:
        require(q.norm is k.norm, "only one of its Q and K is normalised")
        return {}
    require(q.norm.epsilon == k.norm.epsilon, "its norms of Q and K differ in epsilon")
    gammas = {
        role: ledger.computed([norm.gamma], "order as a head's channels", norm.gamma.values[norm.order])
        for role, norm in (("query_gamma", q.norm), ("key_gamma", k.norm))
    }
    return {**gammas, "head_epsilon": q.norm.epsilon}


def _rotary(q: Projection, k: Projection, probe: Probe, ledger: Ledger) -> gs.Constant | None:
    first, second = q.rotation, k.rotation
    if first is None or second is None:
        require(first is second, "only one of its Q and K is rotated")
        return None

    def table() -> gs.Constant:
        alike = np.array_equal(first.order, second.order) and close(first.table, second.table)
        require(alike, "its Q and K are rotated differently")
        return ledger.computed([], "cosine and sine of each position and pair", first.table)

    return probe.once(("rotary", id(first), id(second)), table)


def _fuse(
    parts: list[Projection],
    scores: Scores,
    masking: Masking,
    context_bsw: gs.Variable,
    probe: Probe,
    ledger: Ledger,
    **arguments: Any,
) -> Replacement:
    q, k, v = parts = _grouped(*parts)
    require(all(part.fc.inputs[0] is scores.x for part in parts), "its Q, K and V come from different tensors")
    require(v.scale == 1 and not v.norm and not v.rotation, "its V is scaled, normalised or rotated")
    if masking.relative_bias is not None:
        sources = constants_behind(scores.path.side_inputs)
        arguments["relative_bias"] = ledger.computed(sources, "bias for each head and distance", masking.relative_bias)
    arguments |= _head_norms(q, k, ledger)
    rotary = _rotary(q, k, probe, ledger)
    fc = ops.FC(x=scores.x, kernel=_merge_weights(parts, "kernel", ledger), bias=_merge_weights(parts, "bias", ledger))
    node = ops.QKVToContext(
        qkv=feeding(fc, f"{context_bsw.name}/qkv", np.float32, [None, None, sum(part.columns.size for part in parts)]),
        mask=masking.mask,
        rotary=rotary,
        num_heads=scores.heads,
        num_kv_heads=len(k.columns) % scores.heads,
        reach_back=masking.reach_back,
        reach_ahead=masking.reach_ahead,
        padded_queries=masking.padded_queries,
        **arguments,
    )
    return Replacement(context_bsw, node)


def _product_with_v(graph: gs.Graph, probabilities_bhss: gs.Variable) -> gs.Node:
    """On the way from the softmax there may be reshapes, and a guard that replaces NaN."""
    end, nodes = probabilities_bhss, []
    while passing := [node for node in readers(end) if node.op in RESHAPES | {"Where"}]:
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
    path = longest_path_to(probe, scores, RESHAPES | {"Add", "Sub", "Mul", "Div", "Where"})
    written = [path.start, *(node.outputs[0] for node in path.nodes)]
    require(not any(is_output(graph, tensor) for tensor in written), "its scores are an output")
    bend = producer(path.start)
    uncapped = bend.inputs[0] if bend is not None and bend.op == "Tanh" else None
    q_by_k, position_terms = split_sum(path.start if uncapped is None else uncapped, probe)
    require(softmax.attrs.get("axis", -1) in (-1, len(probe.samples[0].shape(scores)) - 1), "it is not over the keys")
    by_v = _product_with_v(graph, y)
    q = read_projection(probe, ledger, q_by_k.node.inputs[0], from_bhsd)
    k = read_projection(probe, ledger, q_by_k.node.inputs[1], from_bhds)
    v = read_projection(probe, ledger, by_v.inputs[1], from_bhsd)
    x_bsw, heads = q.fc.inputs[0], len(q.columns)
    for sample in probe.samples:
        leading, length = sample.shape(q_by_k.node.inputs[0])[:-2], sample.shape(x_bsw)[1]
        shapes = {sample.shape(tensor) for tensor in (path.start, q_by_k.node.outputs[0])}
        shares = sample.shape(by_v.inputs[0])
        whole = shapes == {(*leading, length, length)} and shares[-2:] == (length, length)
        require(whole and shares[:-2] == sample.shape(by_v.outputs[0])[:-2], NOT_SQUARE)
        for operand, other in ((q_by_k.node.inputs[1], leading), (by_v.inputs[1], shares[:-2])):
            # A product broadcasts one key head over the last of the leading axes.
            own = sample.shape(operand)[:-2]
            require(own == other or (len(other) > 1 and own == (*other[:-1], 1)), _UNEVEN)
    context_bsw = _merged_heads(probe, graph, by_v.outputs[0], x_bsw, from_bhsd)
    to_softmax = Scores(path, x_bsw, heads, is_written_out=True, has_table=bool(q.rotation or position_terms))
    masking = read_masking(probe, to_softmax, may_blind_padding=bool(position_terms))
    to_softmax = replace(to_softmax, has_table=to_softmax.has_table or masking.relative_bias is not None)
    inner_scale = q_by_k.scale * q.scale * k.scale
    tables = position_operands(position_terms, q, k, inner_scale, probe, ledger)
    outer_scale = read_scale(probe, to_softmax)
    require(uncapped is None or (outer_scale > 0 and not tables), "it caps its scores in an unknown way")
    numbers = {"scale": outer_scale * inner_scale, "score_cap": 0.0 if uncapped is None else outer_scale}
    return _fuse([q, k, v], to_softmax, masking, context_bsw, probe, ledger, **numbers, **tables)


@functools.cache
def _from_bsw(heads: int) -> AsHeads:
    def as_heads(values: np.ndarray, batch: int, sequence: int) -> np.ndarray:
        fits = values.shape[:2] == (batch, sequence) and heads > 0 and values.shape[-1] % heads == 0
        require(fits, "its operands are not split into heads")
        return values.reshape(batch, sequence, heads, -1).transpose(0, 2, 1, 3)

    return as_heads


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
    harmless = {"is_causal", "scale", "q_num_heads", "kv_num_heads", "qk_matmul_output_mode", "softmax_precision"}
    options = [name for name, value in node.attrs.items() if name not in harmless and value not in (0, -1)]
    options += [name for name, value in node.attrs.items() if "window" in name and value == 0]
    require(not options, f"it sets {', '.join(options)}")
    require(not any(tensor.name for tensor in node.inputs[4:]), "it has a cache of past keys")
    require(not any(t.outputs or is_output(graph, t) for t in node.outputs[1:]), "its attention map is an output")
    counts = [node.attrs.get(name, 0) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    views = [_from_bsw(count) if len(probe.samples[0].shape(q)) == 3 else from_bhsd for count in counts]
    parts = [read_projection(probe, ledger, *each) for each in zip((q, k, v), views, strict=True)]
    masks = [tensor for tensor in node.inputs[3:4] if tensor.name]
    require(not any(map(probe.is_activation, masks)), "its mask depends on the model's own data")
    x_bsw, (heads, size) = parts[0].fc.inputs[0], parts[0].columns.shape
    context_bsw = _merged_heads(probe, graph, y, x_bsw, views[0])
    scores = Scores(Path(y, y, [], masks), x_bsw, heads, is_written_out=False, has_table=bool(parts[0].rotation))
    masking = read_masking(probe, scores)
    if node.attrs.get("is_causal"):
        masking = replace(masking, reach_ahead=0, padded_queries="attend")
    scale = node.attrs.get("scale", size**-0.5) * (parts[0].scale * parts[1].scale)
    return _fuse(parts, scores, masking, context_bsw, probe, ledger, scale=scale)


RULES = [written_out, standard_op]
