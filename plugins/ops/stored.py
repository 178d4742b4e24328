"""Plugin nodes that come from a file: brought up to date, checked, and identified across releases."""

from typing import Any

import onnx_graphsurgeon as gs

from pipeline.plugins import ops
from pipeline.plugins.ops import attention, gates

# Up to 0.4.0. A plan knows its inputs by position, so the compiled kernels are not affected.
_RENAMED_OPERANDS = {"x_grid": "x_scale_zero_point", "y_grid": "y_scale_zero_point"}
_TWO_LOGARITHMS = "log1p_log1p_relu"


def upgrade(node: gs.Node) -> None:
    """Makes a node of any release what this one would write. Nothing else needs to know of older forms."""
    roles = node.attrs["operands"].split(",")
    node.attrs["operands"] = ",".join(_RENAMED_OPERANDS.get(role, role) for role in roles)
    for name, attribute in ops.OPS[node.op].attributes.items():
        if attribute.added_later and attribute.default is not None:
            node.attrs.setdefault(name, attribute.default)


def check(node: gs.Node, opset: int) -> None:
    """Its operands become part of its body's text, and its attributes constants of its kernels."""
    op = ops.OPS[node.op]
    if op(**{role: gs.Variable("") for role in ops.operands(node)}).attrs["operands"] != node.attrs["operands"]:
        raise ValueError("its operands are not its op's")
    for name, attribute in op.attributes.items():
        # One with no default is optional, and only `build` sets it.
        allowed = (gs.Constant | int | float | None) if attribute.default is None else type(attribute.default)
        if not isinstance(node.attrs.get(name), allowed):
            raise TypeError(f"its {name} is missing, or has another type")
    if [tensor.shape is not None for tensor in node.outputs] != [True]:
        raise ValueError("it has not one output, with a shape")
    if op.attends:
        attention.check(node)
    if node.attrs.get("gated") and ops.operands(node)["bias"].shape[0] % (2 * gates.BLOCK):
        raise ValueError(f"its gate's width is not a multiple of {gates.BLOCK}")
    if op is ops.Neighbours:
        _check_neighbours(node)
    op.function(node.attrs, opset)


def _check_neighbours(node: gs.Node) -> None:
    if not 0 <= (reach := node.attrs["reach"]) <= ops.MAX_NEIGHBOURS:
        raise ValueError(f"its reach is not from 0 to {ops.MAX_NEIGHBOURS}")
    if node.outputs[0].shape[-1] != (2 * reach + 1) * node.inputs[0].shape[-1]:
        raise ValueError("its output is not as wide as the neighbours together")


def format_of(node: gs.Node) -> int:
    """The first format of fused files whose readers take this plugin node rightly."""
    attributes = node.attrs
    if ops.of(node) is ops.Neighbours or attributes.get("score_cap") or attributes.get("activation") == _TWO_LOGARITHMS:
        return 3
    return 1 if _is_of_first_format(node) else 2


def _is_of_first_format(node: gs.Node) -> bool:
    later = {name: each.default for name, each in ops.of(node).attributes.items() if each.added_later}
    roles = set(ops.operands(node))
    return (
        not ops.is_plugin(node, ops.Embedding, ops.Residual, ops.FinishNorm)
        and all(node.attrs[name] == default for name, default in later.items())
        and not roles & {"query_gamma", "rotary", "distance_buckets"}
        and ("position_embeddings" in roles or not ops.of(node).embeds)
        and node.attrs.get("activation") not in ("silu", "log1p_relu")
        and ops.reads(node) is not ops.Reads.CHOSEN_TOKEN
    )


def lasting_attributes(node: gs.Node) -> list[tuple[str, Any]]:
    """Of any node, for a digest: without the defaults of attributes that earlier releases lacked."""
    declared = ops.of(node).attributes if ops.is_plugin(node) else {}
    implied = [(name, attribute.default) for name, attribute in declared.items() if attribute.added_later]
    return sorted(item for item in node.attrs.items() if item not in implied)
