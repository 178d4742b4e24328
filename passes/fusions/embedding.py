"""The sum of the embeddings and its LayerNorm become EmbLayerNorm."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.fusions.skip_layer_norm import norm_arguments
from pipeline.passes.ir.graph import producer
from pipeline.passes.ir.match import is_constant, op, var
from pipeline.passes.ir.rewrite import Declined, require, rule
from pipeline.passes.ir.weights import Ledger
from pipeline.passes.probing.paths import MOVES
from pipeline.passes.probing.probe import Probe
from pipeline.plugins import ops

Arguments = dict[str, Any]


def _lookup(term: gs.Tensor) -> tuple[gs.Constant, gs.Tensor] | None:
    """The table and the index, if the term is a lookup."""
    node = producer(term)
    if node is None or node.op != "Gather" or node.attrs.get("axis", 0) != 0 or not is_constant(node.inputs[0]):
        return None
    table, index = node.inputs
    return (table, index) if table.values.ndim == 2 and table.values.dtype == np.float32 else None


def _uncast(index: gs.Tensor, probe: Probe) -> gs.Tensor:
    while (node := producer(index)) is not None and node.op == "Cast":
        if probe.samples[0].kind(node.inputs[0])[0] not in (np.int32, np.int64):
            break
        index = node.inputs[0]
    return index


def _picks_from_zeros(index: gs.Tensor) -> bool:
    while (node := producer(index)) is not None and node.op in MOVES | {"Expand", "GatherElements", "Cast"}:
        index = node.inputs[0]
    if node is not None and node.op == "ConstantOfShape":
        return "value" not in node.attrs or not node.attrs["value"].values.any()
    return is_constant(index) and not index.values.any()


def _fixed_index(table: gs.Constant, index: gs.Tensor, ids: gs.Tensor, probe: Probe) -> Arguments:
    """An index that depends on no input: token type 0, or a count from some offset."""
    if _picks_from_zeros(index):
        return {"token_type_embeddings": table}
    offset = int(probe.samples[0].value(index).flat[0])
    for sample in probe.with_longest(index, table.shape[0] - offset):
        found, wanted = sample.value(index), np.arange(sample.shape(ids)[1]) + offset
        require(
            offset >= 0 and found.shape[-1:] == wanted.shape and (found == wanted).all(),
            "its positions do not count up",
        )
    return {"position_embeddings": table, "position_offset": offset}


def _counted_ids(table: gs.Constant, index: gs.Tensor, ids: gs.Tensor, words: int, probe: Probe) -> Arguments:
    """RoBERTa's positions: a count of the ids that are not padding, from the padding id."""
    dtype, shape = probe.samples[0].kind(ids)
    padding = int(probe.samples[0].value(index, {ids.name: np.full(shape, words - 1, dtype)}).flat[0]) - 1
    require(0 <= padding < table.shape[0] - 1, "its positions are not RoBERTa's")
    for sample in probe.with_longest(index, table.shape[0] - padding - 1):
        shape = sample.shape(ids)
        low_ids = np.resize(np.arange(words, dtype=dtype), shape)
        for real in probe.masks(shape, np.dtype(bool)):
            given = np.where(real, low_ids if not real.all() else words - 1, padding).astype(dtype)
            steps = given != padding
            wanted = steps.cumsum(1) * steps + padding
            require(np.array_equal(sample.value(index, {ids.name: given}), wanted), "its positions are not RoBERTa's")
    return {"position_embeddings": table, "positions": "ids", "position_offset": padding}


def _folded(term: gs.Tensor, ids: gs.Tensor, probe: Probe, ledger: Ledger) -> Arguments:
    """A lookup that the exporter turned into a constant, or into a slice of the table."""
    node = producer(term)
    while node is not None and node.op in ("Slice", "Unsqueeze", "Expand") and not is_constant(node.inputs[0]):
        node = producer(node.inputs[0])
    source = term if node is None else node.inputs[0]
    require(is_constant(source) and source.values.dtype == np.float32, "one of its embeddings is not a lookup")
    rows = source.values.reshape(-1, source.shape[-1])[: source.shape[-2] if source.values.ndim > 1 else 1]
    is_type = bool((rows == rows[0]).all())
    for sample in probe.samples if is_type else probe.with_longest(term, len(rows)):
        found, wanted = sample.value(term), rows[: 1 if is_type else sample.shape(ids)[1]]
        fits = is_type or found.shape[-2:] == wanted.shape
        require(fits and (found == wanted).all(), "one of its embeddings is not a lookup")
    table = ledger.derive([source], "rows in use", lambda _: rows[:1] if is_type else rows)
    return {"token_type_embeddings" if is_type else "position_embeddings": table}


def _classify(terms: list[gs.Tensor], probe: Probe, ledger: Ledger) -> list[Arguments]:
    """The operands and attributes that each term of the sum gives."""
    lookups = [(found[0], _uncast(found[1], probe)) for term in terms if (found := _lookup(term))]
    direct = [(table, index) for table, index in lookups if probe.sources(index)]
    # The sum does not care which is which, but the names should be right: words have the largest table.
    direct.sort(key=lambda pair: (producer(pair[1]) is not None, "position" in pair[1].name, -pair[0].shape[0]))
    if not direct:
        raise Declined("none of its embeddings is looked up by an input")
    (words, ids), *others = direct
    parts: list[Arguments] = [{"input_ids": ids, "word_embeddings": words}]
    parts += [_folded(term, ids, probe, ledger) for term in terms if not _lookup(term)]
    parts += [_fixed_index(table, index, ids, probe) for table, index in lookups if not probe.sources(index)]
    for table, index in sorted(others, key=lambda pair: -pair[0].shape[0]):
        if any("position_embeddings" in part for part in parts):
            ids_if_any = {} if _picks_from_zeros(index) else {"token_type_ids": index}
            parts.append({"token_type_embeddings": table, **ids_if_any})
            continue
        try:
            parts.append(_counted_ids(table, index, ids, words.shape[0], probe))
        except Declined:  # the positions are an input, or the nodes that work them out stay
            parts.append({"position_embeddings": table, "position_ids": index})
    return parts


@rule(op.LayerNormalization(var("a") + var("b") + var("c") | var("a") + var("b")).named("norm"))
def embedding(
    a: gs.Tensor, b: gs.Tensor, c: gs.Tensor | None, norm: gs.Node, graph: gs.Graph, probe: Probe, ledger: Ledger
) -> gs.Node | None:
    terms = [term for term in (a, b, c) if term is not None]
    if not any(map(_lookup, terms)):
        return None
    parts = _classify(terms, probe, ledger)
    given = {name: value for part in parts for name, value in part.items()}
    distinct = len(given) == sum(map(len, parts))
    require(distinct and "position_embeddings" in given, "its embeddings are not words, positions and token types")
    for sample in probe.samples:
        *tokens, width = sample.shape(norm.inputs[0])
        require(len(tokens) == 2 and list(sample.shape(given["input_ids"])) == tokens, "its ids are not 2-D")
        for role, tensor in given.items():
            if role.endswith("_ids"):
                require(list(sample.shape(tensor)) in (tokens, [1, tokens[1]]), f"its {role} are not one a token")
            if role.endswith("_embeddings"):
                require(tensor.shape[1] == width, f"its {role} are broadcast")
    return ops.EmbLayerNorm(**given, **norm_arguments(norm, graph, probe, ledger))


RULES = [embedding]
