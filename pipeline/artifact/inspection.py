"""Describes a model: its architecture, what is fused, what is left and why, and where each weight came from."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline.artifact.manifest import LOWERED, Manifest
from pipeline.artifact.signature import Signature
from pipeline.passes.fusion import fuse_model, record_of
from pipeline.passes.io.reading import read_model
from pipeline.passes.ir.model import Model
from pipeline.passes.quantised import trained
from pipeline.plugins import ops

Description = dict[str, Any]


def _architecture(model: Model) -> Description:
    found: Description = {}
    for node in filter(ops.is_plugin, model.graph.nodes):
        operands, width = ops.operands(node), node.outputs[0].shape[-1]
        if "kernel" in operands:  # an 8-bit kernel has four values a word
            width, depth = (
                operands["kernel"].shape[0],
                operands["kernel"].shape[1] * (4 if "kernel_scale" in operands else 1),
            )
        if ops.of(node).embeds:
            width = operands["word_embeddings"].shape[1]
            found |= {"vocabulary": operands["word_embeddings"].shape[0], "embedding_size": width}
            found["positions"] = "input" if "position_ids" in operands else node.attrs["positions"]
        elif ops.of(node).attends:
            heads = node.attrs["num_heads"]
            hidden = depth if "kernel" in operands else width  # `build` may pad the heads
            found |= {"layers": found.get("layers", 0) + 1, "hidden_size": hidden, "heads": heads}
            found |= {"head_size": hidden // heads, "relative_bias": "relative_bias" in operands}
        elif node.name.endswith("intermediate_dense"):
            found |= {"intermediate_size": width, "activation": node.attrs["activation"]}
        elif ops.of(node).output is ops.Output.ROW_PER_SEQUENCE:
            found["pooling"] = node.attrs["mode"]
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


def leftover_lines(description: Description) -> list[str]:
    return [f"  {each['op']} '{each['node']}': {each['reason']}" for each in description["leftovers"]]


def fusion_lines(description: Description) -> list[str]:
    lines = [f"Plugin nodes: {counted(description['plugin_nodes'])}"]
    lines += [f"Standard nodes: {counted(description['standard_nodes'])}"]
    if ranges := description["trained_ranges"]:
        lines.append(f"GEMMs with a trained input range: {len(ranges)}")
    return lines + (["Left unfused:", *leftover_lines(description)] if description["leftovers"] else [])


def rounding_lines(dropped: int) -> list[str]:
    note = (
        f"Dropped {dropped} QuantizeLinear and DequantizeLinear pairs on activations, with their rounding and "
        "clamping, so the results are not exactly the export's. `bertfuse validate` measures the difference."
    )
    return [note] if dropped else []


def as_text(description: Description) -> str:
    lines = [] if description.get("fused", True) else ["This file is not fused. Below is what `fuse` makes of it."]
    for section in ("engine", "architecture"):
        if section in description:
            lines += [f"{section.capitalize()}:", *(f"  {k}: {v}" for k, v in description[section].items())]
    lines.append("Inputs: " + ", ".join(f"{each['name']} ({each['type']})" for each in description["inputs"]))
    lines += ["Outputs: " + ", ".join(description["outputs"]), *fusion_lines(description)]
    lines += [*rounding_lines(description["dropped_quantisers"]), "Weights:"]
    for name, origin in description["weights"].items():
        lines.append(f"  {name} <- {' + '.join(origin['sources']) or 'nothing'} ({origin['transform']})")
    return "\n".join(lines)
