"""The lowering passes, in order: from a fused graph to the one that a backend gets."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.graph import tidy
from pipeline.passes.lowering import deferral, lookahead, merging, packing, precision, pruning, quantisation
from pipeline.passes.lowering.folder import Folder
from pipeline.passes.model import Model
from pipeline.passes.prepare import lift_constants, widen
from pipeline.passes.rewrite import rewrite
from pipeline.plugins import ops
from pipeline.plugins.compiler import compile_all, job_of
from pipeline.plugins.encoding import FIELDS, encode
from pipeline.plugins.launches import plan_of, tiles
from pipeline.plugins.target import Target


@dataclass(frozen=True)
class Lowered:
    model: Model
    notes: list[str]  # what will cost speed, and why


@dataclass(frozen=True)
class PluginConfig:
    disabled: frozenset[str] = frozenset()  # ops that become standard nodes
    remove_input_padding: bool = True
    # Trained ranges are those of a norm's own output, so no norm is folded into its readers. Only GEMMs over all
    # tokens can clamp their inputs, so none is pruned either.
    keeps_clamps: bool = False


_EVERYTHING = PluginConfig()


def _beyond_limit(node: gs.Node) -> str | None:
    tensors = {**ops.operands(node), "y": node.outputs[0]}
    widths = {role: tensor.shape[-1] for role, tensor in tensors.items() if tensor.shape}
    return ops.OPS[node.op].limit(widths, node.attrs)


def restructure(fused: Model, config: PluginConfig = _EVERYTHING) -> Lowered:
    """The engine's nodes, still in FP32 and on padded tokens. Calibration runs this."""
    beyond = {node.name: why for node in fused.graph.nodes if ops.is_plugin(node) and (why := _beyond_limit(node))}
    model = fused.expanded(lambda node: node.name in beyond or node.op in config.disabled)
    notes = [f"{name} runs as standard nodes: {why}" for name, why in beyond.items()]
    graph = model.graph
    lift_constants(graph)
    fold = Folder()
    always = [merging.RULES, deferral.WRITERS]
    for rules in always if config.keeps_clamps else [pruning.RULES, *always, deferral.READERS]:
        rewrite(graph, rules, fold=fold)
    return Lowered(model, notes)


def lower(
    fused: Model,
    dtype: np.dtype,
    choose: Callable[[Model], quantisation.Quantisation] | None = None,
    config: PluginConfig = _EVERYTHING,
) -> Lowered:
    """The graph for the plugin library, still without its kernels. `choose` gets the restructured model."""
    restructured = restructure(fused, config)
    model, graph, notes = restructured.model, restructured.model.graph, restructured.notes
    if choose:
        quantisation.quantise(graph, choose(model))
    if obstacle := packing.remove_padding(graph) if config.remove_input_padding else "remove_input_padding is off":
        notes.append(f"padding is computed like real tokens: {obstacle}")
    rewrite(graph, deferral.AFTER_PACKING)
    precision.narrow(graph, dtype, keep_vectors=True)
    precision.cast_unsupported_inputs(graph)
    rewrite(graph, precision.CASTS_ON_PLUGINS)
    quantisation.spread_nan(graph)
    lookahead.announce_weights(graph)
    tidy(graph)
    return Lowered(model, notes)


def lower_to_standard(fused: Model, dtype: np.dtype) -> Lowered:
    """The graph for a backend that has no plugin layers."""
    model = fused.copy()
    precision.narrow(model.graph, dtype)
    return Lowered(model.expanded(), ["the engine has no plugins: it runs their reference bodies, padding included"])


def attach_kernels(
    graph: gs.Graph,
    target: Target,
    batch: int,
    sequence: int,
    progress: Callable[[int, int], None] = lambda *_: None,
    choose: tiles.Choose = tiles.fastest,
) -> None:
    """Compiles each plugin node's kernels for shapes up to these sizes, and stores them in its attributes."""
    plans = [(node, plan_of(node, target, batch, sequence, choose)) for node in graph.nodes if ops.is_plugin(node)]
    binaries = compile_all((job_of(launch, target) for _, plan in plans for launch in plan.launches), progress)
    for node, plan in plans:
        node.attrs |= {name: gs.Constant(name, values) for name, values in encode(plan, binaries, target).items()}
        node.attrs |= {"plugin_version": ops.PLUGIN_VERSION, "plugin_namespace": ops.DOMAIN}
        if ops.is_plugin(node, ops.FCSkip) or ops.eight_bits_of(node, "y") is not None:  # see launches/parts.py
            node.outputs[0].shape = [None] * len(plan.output.shape)


def as_reference(lowered: Model) -> Model:
    """What a lowered graph is meant to compute, in a form that onnxruntime runs: FP32, on the rounded weights."""
    model = lowered.copy()
    for node in filter(ops.is_plugin, model.graph.nodes):
        node.attrs = {name: value for name, value in node.attrs.items() if name not in FIELDS and "plugin_" not in name}
    quantisation.decode_weights(model.graph)
    widen(model.graph)
    return model
