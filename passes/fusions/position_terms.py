"""DeBERTa's scores: Q K', plus the products of Q and of K with tables that a bucket of the distance picks a row of.

    q @ k.T + gather(q @ position_keys.T, buckets) + gather(k @ position_queries.T, buckets).T

Each term may have a scale of its own.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.fusions.projections import Projection, from_bhsd, read_projection
from pipeline.passes.ir.graph import constants_behind, is_output, producer
from pipeline.passes.ir.rewrite import Declined, require
from pipeline.passes.ir.weights import Ledger
from pipeline.passes.probing.probe import Probe, kept
from pipeline.passes.probing.rows import by_distance, distances_in, rows_of
from pipeline.passes.probing.thresholds import covering_samples, has_threshold, samples_to_longest

_NOT_A_PRODUCT = "its input is not a scaled and masked product of Q and K"
_UNKNOWN_TERM = "it adds a term to Q K' that is not a product with a table by distance"
_MAX_DEPTH = 8


@dataclass(frozen=True)
class Summand:
    node: gs.Node
    scale: float
    is_transposed: bool


def _number(tensor: gs.Tensor, probe: Probe) -> float:
    require(not probe.sources(tensor) and math.prod(probe.samples[0].shape(tensor)) == 1, _UNKNOWN_TERM)
    values = {sample.value(tensor).item() for sample in probe.samples}
    require(len(values) == 1 and not has_threshold(probe, [tensor]), _UNKNOWN_TERM)
    return values.pop()


def _summands(y: gs.Tensor, scale: float, transposed: bool, probe: Probe, depth: int = 0) -> Iterator[Summand]:
    node = producer(y)
    if node is None or depth > _MAX_DEPTH or is_output(probe.graph, y):
        raise Declined(_NOT_A_PRODUCT)
    if node.op in ("MatMul", "GatherElements"):
        require(scale != 0 and math.isfinite(scale), _UNKNOWN_TERM)
        yield Summand(node, scale, transposed)
        return
    require(node.op in ("Add", "Mul", "Div", "Transpose"), _NOT_A_PRODUCT)
    data = [tensor for tensor in node.inputs if probe.is_activation(tensor)]
    numbers = [_number(tensor, probe) for tensor in node.inputs if not probe.is_activation(tensor)]
    require(all(sample.shape(each) == sample.shape(y) for sample in probe.samples for each in data), _UNKNOWN_TERM)
    if node.op == "Transpose":
        *leading, queries, keys = range(len(probe.samples[0].shape(y)))
        require(list(node.attrs.get("perm", ())) == [*leading, keys, queries], _UNKNOWN_TERM)
        transposed = not transposed
    elif node.op == "Add":
        require(not any(numbers), _UNKNOWN_TERM)
    else:
        require(numbers and numbers[0] and (node.op == "Mul" or probe.is_activation(node.inputs[0])), _UNKNOWN_TERM)
        scale = scale * numbers[0] if node.op == "Mul" else scale / numbers[0]
    for tensor in data:
        yield from _summands(tensor, scale, transposed, probe, depth + 1)


def split_sum(products: gs.Tensor, probe: Probe) -> tuple[Summand, list[Summand]]:
    """Q K', and the terms that are added to it."""
    summands = list(_summands(products, 1.0, False, probe))
    plain = [each for each in summands if each.node.op == "MatMul"]
    require(len(plain) == 1 and not plain[0].is_transposed, _NOT_A_PRODUCT)
    return plain[0], [each for each in summands if each is not plain[0]]


def _table(across: gs.Tensor, x_bsw: gs.Tensor, heads: int, probe: Probe) -> np.ndarray:
    """[H, buckets, D], from its transpose, which may be repeated for each sequence."""
    require(not probe.sources(across) and not has_threshold(probe, [across]), _UNKNOWN_TERM)
    tables = []
    for sample in probe.samples:
        values = sample.value(across)
        require(math.prod(values.shape[:-2]) in (heads, sample.shape(x_bsw)[0] * heads), _UNKNOWN_TERM)
        require(values.ndim < 4 or values.shape[-3] == heads, _UNKNOWN_TERM)
        tables += list(values.reshape(-1, heads, *values.shape[-2:]))
    require(all(np.array_equal(each, tables[0]) for each in tables), _UNKNOWN_TERM)
    return tables[0].swapaxes(1, 2)


def _buckets(index: gs.Tensor, x_bsw: gs.Tensor, probe: Probe) -> np.ndarray:
    """[2 * longest - 1], by the column's position minus the row's."""
    require(not probe.sources(index), "its buckets of distances depend on an input")
    covering_samples(probe, [index], has_table=True)
    samples = samples_to_longest(probe, has_table=True)
    rows = [rows_of(sample, index, sample.shape(x_bsw)[1], {}, covering=True) for sample in samples]

    def read() -> np.ndarray:
        table = by_distance(max(rows, key=lambda each: each.queries[-1]))
        table = table.reshape(-1, table.shape[-1])[0]
        for each in rows:
            require((each.values == table[distances_in(each) + len(table) // 2]).all(), _UNKNOWN_TERM)
        return kept(table)

    return probe.once(("buckets", *(id(each.values) for each in rows)), lambda: (read(), rows))[0]


def position_operands(
    terms: list[Summand], q: Projection, k: Projection, scale: float, probe: Probe, ledger: Ledger
) -> dict[str, gs.Constant]:
    """The operands of QKVToContext, which multiplies every term by what Q K' is multiplied by: `scale`."""
    operands, x_bsw = {}, q.fc.inputs[0]
    for term in terms:
        role, expected = ("position_queries", k) if term.is_transposed else ("position_keys", q)
        (by_bucket, index), rank = term.node.inputs, len(probe.samples[0].shape(term.node.outputs[0]))
        product = producer(by_bucket)
        if product is None or product.op != "MatMul" or term.node.attrs.get("axis") not in (-1, rank - 1):
            raise Declined(_UNKNOWN_TERM)
        require(all(s.shape(by_bucket)[:-1] == s.shape(index)[:-1] for s in probe.samples), _UNKNOWN_TERM)
        content = read_projection(probe, ledger, product.inputs[0], from_bhsd)
        is_plain = not any(each.norm or each.rotation for each in (content, expected))
        is_same = content.fc is expected.fc and np.array_equal(content.columns, expected.columns)
        require(is_plain and is_same and role not in operands, _UNKNOWN_TERM)
        gain = np.float32(term.scale * content.scale / scale)
        table = np.ascontiguousarray(_table(product.inputs[1], x_bsw, len(q.columns), probe) * gain)
        buckets = _buckets(index, x_bsw, probe)[:: -1 if term.is_transposed else 1].astype(np.int32)
        require(buckets.min() >= 0 and buckets.max() < table.shape[1], _UNKNOWN_TERM)
        sources = constants_behind([product.inputs[1]])
        operands[role] = ledger.computed(sources, "project each bucket, by head", table)
        shared = operands.setdefault("distance_buckets", ledger.computed([], "bucket of each distance", buckets))
        require(np.array_equal(shared.values, buckets), "its two position terms have different buckets")
    sizes = {table.shape for role, table in operands.items() if role != "distance_buckets"}
    require(len(sizes) <= 1, "its two position terms have different buckets")
    return operands
