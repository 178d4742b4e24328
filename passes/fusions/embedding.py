"""The sum of the embeddings and its norm become EmbLayerNorm. A sum that goes on without one becomes Embedding."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.fusions.norms import norm_arguments, norm_of
from pipeline.passes.ir.graph import has_one_reader, producer, readers
from pipeline.passes.ir.match import is_constant, is_scalar, op, scalar, var
from pipeline.passes.ir.rewrite import Declined, require, rule
from pipeline.passes.ir.weights import Ledger
from pipeline.passes.probing.masks import trial_masks
from pipeline.passes.probing.nodes import MOVES
from pipeline.passes.probing.probe import Probe
from pipeline.passes.probing.thresholds import covering_samples
from pipeline.plugins import ops

type Arguments = dict[str, Any]
_MOST_TOKEN_TYPES = 16


def _lookup(term: gs.Tensor) -> tuple[gs.Constant, gs.Tensor] | None:
    """The table and the index, if the term is a lookup."""
    node = producer(term)
    if node is None or node.op != "Gather" or node.attrs.get("axis", 0) != 0 or not is_constant(node.inputs[0]):
        return None
    table, index = node.inputs
    return (table, index) if table.values.ndim == 2 and table.values.dtype == np.float32 else None


def _uncast(index: gs.Tensor, probe: Probe) -> gs.Tensor:
    while (node := producer(index)) is not None and node.op == "Cast":
        if probe.samples[0].type(node.inputs[0]).dtype not in (np.int32, np.int64):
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
    require(0 <= offset < table.shape[0], "its positions do not count up")
    for sample in covering_samples(probe, [index], table.shape[0] - offset):
        actual, expected = sample.value(index), np.arange(sample.shape(ids)[1]) + offset
        require(actual.shape[-1:] == expected.shape and (actual == expected).all(), "its positions do not count up")
    return {"position_embeddings": table, "position_offset": offset}


def _padding_id(index: gs.Tensor, ids: gs.Tensor, probe: Probe) -> int:
    """The one id that the index tells from the others. No probe could try them all."""
    waiting, seen, compared_with = [index], set(), set()
    for tensor in waiting:
        node = producer(tensor)
        if tensor.name in seen or not probe.sources(tensor):
            continue
        seen.add(tensor.name)
        if node is None or tensor is ids:
            raise Declined("its positions are not RoBERTa's")
        if node.op == "Equal" and any(_uncast(each, probe) is ids for each in node.inputs):
            require(any(map(is_scalar, node.inputs)), "its positions are not RoBERTa's")
            compared_with |= {each.values.item() for each in node.inputs if is_scalar(each)}
        else:
            waiting += node.inputs
    require(len(compared_with) == 1, "its positions are not RoBERTa's")
    return int(compared_with.pop())


def _counted_ids(table: gs.Constant, index: gs.Tensor, ids: gs.Tensor, probe: Probe) -> Arguments:
    """RoBERTa's positions: a count of the ids that are not padding, from the padding id."""
    padding = _padding_id(index, ids, probe)
    require(0 <= padding < table.shape[0] - 1, "its positions are not RoBERTa's")
    for sample in covering_samples(probe, [index], table.shape[0] - padding - 1):
        dtype, shape = sample.type(ids)
        for real in trial_masks(probe, shape, np.dtype(bool)):
            actual = sample.value(index, {ids.name: (padding + real).astype(dtype)})
            require(np.array_equal(actual, real.cumsum(1) * real + padding), "its positions are not RoBERTa's")
    return {"position_embeddings": table, "positions": "ids", "position_offset": padding}


def _folded(term: gs.Tensor, ids: gs.Tensor, probe: Probe, ledger: Ledger) -> Arguments:
    """A lookup that the exporter turned into a constant, or into a slice of the table."""
    source = term
    while (node := producer(source)) is not None and node.op in ("Slice", "Unsqueeze", "Expand"):
        source = node.inputs[0]
    is_table = is_constant(source) and source.values.dtype == np.float32 and source.values.ndim and source.values.size
    require(is_table, "one of its embeddings is not a lookup")
    rows = source.values.reshape(-1, source.shape[-1])[: source.shape[-2] if source.values.ndim > 1 else 1]
    is_type = bool((source.values == rows[0]).all())
    for sample in probe.samples if is_type else covering_samples(probe, [term], len(rows)):
        actual, expected = sample.value(term), rows[: 1 if is_type else sample.shape(ids)[1]]
        fits = is_type or actual.shape[-2:] == expected.shape
        require(fits and (actual == expected).all(), "one of its embeddings is not a lookup")
    table = ledger.derive([source], "rows in use", lambda _: rows[:1] if is_type else rows)
    return {"token_type_embeddings" if is_type else "position_embeddings": table}


def _classify(terms: list[gs.Tensor], probe: Probe, ledger: Ledger) -> list[Arguments]:
    """The operands and attributes that each term of the sum gives."""
    lookups = [(table, _uncast(index, probe)) for table, index in filter(None, map(_lookup, terms))]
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
            parts.append(_counted_ids(table, index, ids, probe))
        except Declined:  # the positions are an input, or the nodes that work them out stay
            # Token types taken for positions would end the model at two tokens.
            kind = "position" if table.shape[0] > _MOST_TOKEN_TYPES else "token_type"
            parts.append({f"{kind}_embeddings": table, f"{kind}_ids": index})
    return parts


def _unscaled(term: gs.Tensor) -> tuple[gs.Tensor, float]:
    scaled = (var("rows", lambda tensor: _lookup(tensor) is not None) * scalar("scale")).fits(term, {})
    return next(((bound["rows"], float(bound["scale"].values.item())) for bound in scaled), (term, 1.0))


def _lookups(total: gs.Tensor, summands: list[gs.Tensor | None], probe: Probe, ledger: Ledger) -> Arguments | None:
    """The operands and attributes of the sum, or None if it has no lookup."""
    terms = [_unscaled(term) for term in summands if term is not None]
    if not any(_lookup(term) for term, _ in terms):
        return None
    parts = _classify([term for term, _ in terms], probe, ledger)
    for term, scale in terms:
        if scale != 1:
            table, index = term.inputs[0].inputs
            is_words = table is parts[0]["word_embeddings"] and _uncast(index, probe) is parts[0]["input_ids"]
            require(is_words, "it scales other embeddings than the words")
            parts.append({"word_scale": scale})
    arguments = {name: value for part in parts for name, value in part.items()}
    require(len(arguments) == sum(map(len, parts)), "its embeddings are not words, positions and token types")
    for sample in probe.samples:
        *tokens, width = sample.shape(total)
        require(len(tokens) == 2 and list(sample.shape(arguments["input_ids"])) == tokens, "its ids are not 2-D")
        for role, tensor in arguments.items():
            if role.endswith("_ids"):
                require(
                    list(sample.shape(tensor)) in (tokens, [1, tokens[1]]), f"its {role} are not one for each token"
                )
            if role.endswith("_embeddings"):
                require(tensor.shape[1] == width, f"its {role} are broadcast")
    return arguments


_SUM = var("a") + var("b") + var("c") | var("a") + var("b")


@rule(norm_of(_SUM | var("a")))
def with_norm(
    a: gs.Tensor,
    b: gs.Tensor | None,
    c: gs.Tensor | None,
    norm: gs.Node,
    graph: gs.Graph,
    probe: Probe,
    ledger: Ledger,
) -> gs.Node | None:
    total = norm.inputs[0]
    if not has_one_reader(graph, total) or (arguments := _lookups(total, [a, b, c], probe, ledger)) is None:
        return None
    return ops.EmbLayerNorm(**arguments, **norm_arguments(norm, graph, probe, ledger))


@rule(_SUM | op.Gather() | op.Gather() * scalar("scale"))
def without_norm(
    a: gs.Tensor | None, b: gs.Tensor | None, c: gs.Tensor | None, y: gs.Variable, probe: Probe, ledger: Ledger
) -> gs.Node | None:
    if not any(ops.is_plugin(node) or node.op == "LayerNormalization" for node in readers(y)):
        return None  # the sum may go on
    arguments = _lookups(y, [y] if a is None else [a, b, c], probe, ledger)
    return None if arguments is None else ops.Embedding(**arguments)


RULES, LATER_RULES = [with_norm], [without_norm]
