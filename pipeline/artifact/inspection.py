"""Describes a model: its architecture, what is fused, what is left and why, and where each weight came from."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx_graphsurgeon as gs

from pipeline.artifact.manifest import LOWERED, Manifest
from pipeline.artifact.signature import Signature
from pipeline.passes.fusion import fuse_model, record_of
from pipeline.passes.io.reading import read_model
from pipeline.passes.ir.graph import made_by
from pipeline.passes.ir.model import Model
from pipeline.passes.quantised import trained
from pipeline.plugins import ops

Description = dict[str, Any]
MEANINGS = {
    "EmbLayerNorm": "looks up the embeddings, adds them and normalises",
    "Embedding": "looks up the embeddings and adds them",
    "QKVToContext": "attention",
    "SkipLayerNorm": "adds the residual and normalises",
    "FC": "a linear layer, with its activation",
    "Neighbours": "zeroes padding, and sets tokens side by side for a convolution",
    "Pool": "pools a text's tokens into one vector",
    "Normalize": "scales a vector to length 1",
    "SpanLogits": "the start or end logits of an answer",
    "Pack": "finds the real tokens, so that padding is skipped",
    "Unpack": "puts tokens back at their padded positions",
    "FCSkip": "a linear layer that adds the residual",
    "NormFC": "a linear layer that normalises its input",
    "FCQKVToContext": "the query, key and value layers, with attention",
    "Residual": "adds the residual",
    "NormSkip": "normalises a block's output and adds the residual",
    "FCMaxPool": "a linear layer, and each output's maximum over a text's tokens",
    "FinishNorm": "a normalisation on its own",
}


def _attention(node: gs.Node) -> Description:
    """Its later parts are listed only where the model has them. `build` may have padded the heads."""
    operands, heads = ops.operands(node), node.attrs["num_heads"]
    kv_heads = node.attrs["num_kv_heads"] or heads
    if projection := node if "kernel" in operands else made_by(node.inputs[0], ops.FC):
        rows, hidden = ops.operands(projection)["kernel"].shape
        hidden *= 4 if "kernel_scale" in ops.operands(projection) else 1  # an 8-bit kernel has four values a word
    else:
        rows, hidden = node.inputs[0].shape[-1], node.outputs[0].shape[-1]
    size = rows // (heads + 2 * kv_heads)
    is_padded = "kernel" in operands and hidden % heads == 0 and size / 2 < max(hidden // heads, 9) <= size
    found = {"hidden_size": hidden, "heads": heads, "head_size": hidden // heads if is_padded else size}
    parts = {
        "key_value_heads": kv_heads != heads and kv_heads,
        "positions": "rotary" if "rotary" in operands else "distance_buckets" in operands and "relative",
        "causal": node.attrs["reach_ahead"] == 0,
        "window_reach": max(node.attrs["reach_back"], node.attrs["reach_ahead"], 0),
        "query_key_norm": "query_gamma" in operands,
    }
    return {**found, "relative_bias": "relative_bias" in operands, **{name: v for name, v in parts.items() if v}}


def _architecture(model: Model) -> Description:
    found: Description = {}
    for node in filter(ops.is_plugin, model.graph.nodes):
        operands = ops.operands(node)
        if ops.of(node).embeds:
            found["vocabulary"], found["embedding_size"] = operands["word_embeddings"].shape
            if "position_embeddings" in operands:
                found["positions"] = "input" if "position_ids" in operands else node.attrs["positions"]
        elif ops.of(node).attends:
            found |= {"layers": found.get("layers", 0) + 1, **_attention(node)}
        elif node.name.endswith("intermediate_dense"):
            width = operands["kernel"].shape[0] // (1 + node.attrs["gated"])
            found |= {
                "intermediate_size": width,
                "activation": "gated " * node.attrs["gated"] + node.attrs["activation"],
            }
        elif ops.of(node).output is ops.Output.ROW_PER_SEQUENCE:
            found["pooling"] = node.attrs.get("mode", "max")
    return found


def describe(model: Model) -> Description:
    """Of a fused or lowered model."""
    record, signature = record_of(model) or {}, Signature.of(model.graph)
    return {
        "architecture": {**_architecture(model), "longest_sequence": signature.longest},
        "inputs": [asdict(each) for each in signature.inputs],
        "outputs": signature.outputs,
        "plugin_nodes": Counter(node.op for node in model.graph.nodes if ops.is_plugin(node)),
        "standard_nodes": Counter(node.op for node in model.graph.nodes if not ops.is_plugin(node)),
        "leftovers": record.get("leftovers", []),
        "trained_ranges": trained.input_ranges(model),
        "dropped_quantisers": trained.dropped_pairs(model),
        "weights": record.get("weights", {}),
    }


def inspect(path: Path) -> Description:
    """An unfused file is described as `fuse` would leave it."""
    if path.is_dir():
        manifest = asdict(Manifest.load(path))
        engine = {name: manifest[name] for name in ("backend", "precision", "arch", "profiles", "bertfuse_version")}
        return {"engine": engine, **describe(read_model(path / LOWERED))}
    model = read_model(path)
    was_fused = record_of(model) is not None
    fuse_model(model)
    return {"fused": was_fused, **describe(model)}


def counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"


def missed_fusions(description: Description) -> dict[tuple[str, str], list[str]]:
    """The unfused nodes' names, by op and reason."""
    groups: dict[tuple[str, str], list[str]] = {}
    for each in description["leftovers"]:
        groups.setdefault((each["op"], each["reason"]), []).append(each["node"])
    return groups


def leftover_lines(description: Description) -> list[str]:
    return [
        f"  {len(nodes)} {op} ('{nodes[0]}'{' and others' * (len(nodes) > 1)}): {reason}"
        for (op, reason), nodes in missed_fusions(description).items()
    ]


def _fused_lines(counts: Counter[str]) -> list[str]:
    width = max(map(len, counts), default=0)
    lines = [f"{count:6} {op:{width}}  {MEANINGS.get(op, '')}".rstrip() for op, count in counts.items()]
    return ["Fused nodes:", *lines] if lines else ["Fused nodes: none"]


def fusion_lines(description: Description) -> list[str]:
    lines = [*_fused_lines(description["plugin_nodes"]), f"Other ONNX nodes: {counted(description['standard_nodes'])}"]
    if ranges := description["trained_ranges"]:
        lines.append(f"Linear layers with an input range from quantisation-aware training: {len(ranges)}")
    return lines + (["Not fused, and why:", *leftover_lines(description)] if description["leftovers"] else [])


def rounding_lines(dropped: int) -> list[str]:
    note = (
        f"Dropped {dropped} QuantizeLinear and DequantizeLinear pairs on activations, with their rounding and "
        "clipping, so the results are not exactly the export's. `bertfuse validate` measures the difference."
    )
    return [note] if dropped else []


def _fact(key: str, value: Any) -> str:
    if key == "profiles":
        key, value = "largest batches (texts x tokens)", ", ".join(f"{texts} x {tokens}" for texts, tokens in value)
    elif isinstance(value, bool):
        value = "yes" if value else "no"
    name = "GPU architecture" if key == "arch" else key.replace("_", " ")
    return f"  {name}: {'not known' if value is None else value}"


def as_text(description: Description) -> str:
    lines = [] if description.get("fused", True) else ["This file is not fused. Below is what `fuse` makes of it."]
    for section in ("engine", "architecture"):
        if section in description:
            lines += [f"{section.capitalize()}:", *(_fact(*each) for each in description[section].items())]
    lines.append("Inputs: " + ", ".join(f"{each['name']} ({each['type']})" for each in description["inputs"]))
    lines += ["Outputs: " + ", ".join(description["outputs"]), *fusion_lines(description)]
    lines += [*rounding_lines(description["dropped_quantisers"]), "Weights, and where each came from in the export:"]
    for name, origin in description["weights"].items():
        lines.append(f"  {name} <- {' + '.join(origin['sources']) or 'nothing'} ({origin['transform']})")
    return "\n".join(lines)
