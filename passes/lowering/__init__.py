"""The lowering passes, in order: from a fused graph to the one that a backend gets."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pipeline.passes.ir.graph import tidy
from pipeline.passes.ir.model import Model
from pipeline.passes.ir.prepare import lift_constants
from pipeline.passes.ir.rewrite import rewrite
from pipeline.passes.lowering import (
    deferral,
    lookahead,
    merging,
    packing,
    precision,
    pruning,
    quantisation,
    residuals,
    streams,
)
from pipeline.passes.lowering.folded_weights import FoldedWeights
from pipeline.plugins import ops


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


def restructure(fused: Model, config: PluginConfig = _EVERYTHING) -> Lowered:
    """The engine's nodes, still in FP32 and on padded tokens. Calibration runs this."""
    beyond = {node.name: why for node in ops.plugins_in(fused.graph) if (why := ops.of(node).limit(node))}
    model = fused.expanded(lambda node: node.name in beyond or node.op in config.disabled)
    notes = [
        f"a fused node gets no kernel, as {why} ({count} in all)" for why, count in Counter(beyond.values()).items()
    ]
    graph = model.graph
    lift_constants(graph)
    packing.simplify_padding(graph)
    fold = FoldedWeights()
    always = [merging.RULES, residuals.SEPARATE, deferral.WRITERS]
    for rules in always if config.keeps_clamps else [pruning.RULES, *always, deferral.READERS]:
        rewrite(graph, rules, fold=fold)
    streams.absorb(graph, fold)
    rewrite(graph, residuals.REJOIN)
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
    if not config.keeps_clamps:  # a pre-norm model's norms, now that it is known which GEMMs read 8 bits
        rewrite(graph, deferral.READERS, fold=FoldedWeights("late "))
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
    return Lowered(model.expanded(), ["this backend runs its own layers, not our kernels, and computes padding too"])
