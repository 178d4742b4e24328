"""The fusion passes, in order."""

import contextlib
import json
from dataclasses import asdict

import onnx_graphsurgeon as gs

from pipeline.passes.fusions import (
    attention,
    canonical,
    embedding,
    fc,
    gate,
    heads,
    masked,
    neighbours,
    norms,
    reshapes,
    rotary,
)
from pipeline.passes.fusions.names import assign_names
from pipeline.passes.io.structure import MAX_PLUGINS
from pipeline.passes.ir import budget
from pipeline.passes.ir.graph import tidy
from pipeline.passes.ir.model import Model, weight_count
from pipeline.passes.ir.prepare import drop_identities, prepare
from pipeline.passes.ir.rewrite import rewrite
from pipeline.passes.ir.weights import Ledger
from pipeline.passes.limits import run_cost
from pipeline.passes.probing.probe import WORTH_CHECKING, Probe
from pipeline.passes.quantised import qdq, trained
from pipeline.plugins import ops
from pipeline.plugins.errors import BertfuseError, require_format
from pipeline.plugins.ops.stored import format_of

FORMAT = 3  # a file whose nodes all fit an earlier format keeps that number, so that older releases read it
TEXT_RECORD = "bertfuse.text"  # the metadata key of how text becomes inputs
POSITIONS = "bertfuse.positions"  # the metadata key of a length past which the export is not the model
RECORD = "bertfuse.fusion"  # the metadata key of what `fuse` did
LEFTOVERS = ("Softmax", "Attention", "LayerNormalization", "RMSNormalization", "Sqrt")

_STAGES = [
    [canonical.unshifted_layer_norm],
    fc.RULES,
    gate.RULES,
    norms.RMS_RULES,
    embedding.RULES,
    embedding.LATER_RULES,
    attention.RULES,
    norms.RULES,
    norms.RESIDUAL_RULES,
    [masked.sparse_pooling],
    heads.RULES,
    masked.AFTER_POOLING,
    [neighbours.convolution, neighbours.activation_of_zeroed, fc.activation],
    [masked.zeroed_padding],
    [neighbours.zeroing, *embedding.LATER_RULES],
    [canonical.shape_from_inputs],
]


def _annotate(graph: gs.Graph, probe: Probe) -> None:
    """Gives inner tensors their types and ranks, and plugins' tensors their widths: `build` relies on these."""
    for node in graph.nodes:
        for tensor in node.outputs:
            inferred = probe.samples[0].types.get(tensor.name)
            if inferred and not any(tensor is output and tensor.shape is not None for output in graph.outputs):
                tensor.dtype, tensor.shape = inferred.dtype, [None] * len(inferred.shape)
    for node in filter(ops.is_plugin, graph.nodes):
        has_width = ops.of(node).output is not ops.Output.VALUE_PER_TOKEN
        for tensor in [*ops.operands_holding(node, ops.Holds.DATA).values(), *(node.outputs if has_width else [])]:
            if inferred := probe.samples[0].types.get(tensor.name):
                tensor.shape = [*(tensor.shape or [None] * len(inferred.shape))[:-1], inferred.shape[-1]]
    for tensor in graph.inputs:
        if tensor.shape is None:
            tensor.shape = ["batch", "sequence"]


def record_of(model: Model) -> dict | None:
    """The leftovers and the weight map of a fused model."""
    if RECORD not in model.metadata:
        return None
    try:
        record = json.loads(model.metadata[RECORD])
        require_format("the fused file", record["format"], FORMAT)
        texts = [each[key] for each in record["leftovers"] for key in ("node", "op", "reason")]
        texts += [text for each in record["weights"].values() for text in (each["transform"], *each["sources"])]
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("a name is not text")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BertfuseError(f"the fused file's record is damaged ({error!r}): fuse the export again") from error
    return record


def _require_readable(graph: gs.Graph, weights_before: int) -> None:
    """Each role of a shared weight gets a copy in the file."""
    if sum(map(ops.is_plugin, graph.nodes)) > MAX_PLUGINS:
        raise BertfuseError(f"fused, the graph has more than {MAX_PLUGINS} plugin nodes, which is the limit")
    if 4 * weight_count(graph) > (most := budget.most_bytes(weights_before)):
        raise BertfuseError(f"fused, the graph has more than {most / 2**30:.1f} GiB of weights, which is the limit")


def fuse_model(model: Model) -> None:
    """Fuses in place, and stores the record in the metadata. A fused model is only checked."""
    if record_of(model) is not None:
        run_cost.check(model)
        return
    with budget.for_weights(weights := weight_count(model.graph)):
        _fuse(model)
    _require_readable(model.graph, weights)


def _canonicalise(graph: gs.Graph, probe: Probe, ledger: Ledger) -> tuple[Probe, dict[str, str]]:
    """Returns a probe of the result, and the new names of the products that moved."""
    rewrite(graph, [*canonical.RULES, reshapes.bias_before_split, rotary.written_out], probe=probe, ledger=ledger)
    renamed = reshapes.unflatten_rows(graph, probe, ledger)
    if any(tensor.name not in probe.producers for node in graph.nodes for tensor in node.outputs):
        tidy(graph)
        rewrite(graph, canonical.RULES, probe=(probe := Probe(graph, probe.worth_checking)), ledger=ledger)
    return probe, renamed


def _worth_checking(model: Model) -> int:
    """The most tokens that the model takes, if its file says so. Whoever reads the text record reports damage."""
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        stated = model.metadata.get(POSITIONS)
        positions = int(stated) if stated else json.loads(model.metadata[TEXT_RECORD])["positions"]
        if type(positions) is int and positions > 0:
            return min(positions, ops.MAX_SEQUENCE)
    return WORTH_CHECKING


def _fuse(model: Model) -> None:
    graph, ledger = model.graph, Ledger()
    prepare(graph)
    stripped = qdq.strip(graph, ledger)
    run_cost.check_probed(probe := Probe(graph, _worth_checking(model)))
    probe, renamed = _canonicalise(graph, probe, ledger)
    reasons: dict[str, str] = {}
    for rules in _STAGES:
        reasons = rewrite(graph, rules, probe=probe, ledger=ledger) | reasons
    leftovers = [
        {"node": node.name or node.outputs[0].name, "op": node.op, "reason": reasons[node.outputs[0].name]}
        for node in graph.nodes
        if node.op in LEFTOVERS and node.outputs[0].name in reasons
    ]
    ranges = trained.ranges_of_nodes(graph, probe, {renamed.get(n, n): each for n, each in stripped.ranges.items()})
    drop_identities(graph)
    _annotate(graph, probe)
    weights = {name: asdict(origin) for name, origin in assign_names(graph, ledger).items()}
    carried = trained.input_ranges(model)  # from a checkpoint
    trained.store(model, {node.name: learned or carried.get(node.name) for node, learned in ranges}, stripped.dropped)
    version = max(map(format_of, ops.plugins_in(graph)), default=1)
    model.metadata[RECORD] = json.dumps({"format": version, "leftovers": leftovers, "weights": weights})


def without_rounding(export: Model) -> Model | None:
    """What the fused form of this export is meant to compute, if that is not the export's own result."""
    if record_of(export) is not None or not any(node.op == "QuantizeLinear" for node in export.graph.nodes):
        return None
    model = export.copy()
    with budget.for_weights(weight_count(model.graph)):
        prepare(model.graph)
        return model if qdq.strip(model.graph, Ledger()).dropped else None
