"""Attention, described once for every op that `attends`, and for the passes and launches that handle them."""

from dataclasses import dataclass

import onnx_graphsurgeon as gs

from pipeline.plugins.ops.traits import Attribute, Attributes, Holds, Roles, holding, operands

MAX_HEAD_SIZE = 128

OPERANDS = [*holding(Holds.MASK, "mask?"), *holding(Holds.WEIGHTS, "relative_bias?")]
ATTRIBUTES = {"num_heads": Attribute(1), "scale": Attribute(1.0)}


@dataclass(frozen=True)
class Attention:
    """softmax(scale * Q K' + bias) V for each head. A token's projection is laid out [heads, 3, head_size]."""

    heads: int
    head_size: int
    scale: float
    has_mask: bool  # packed tokens need none
    has_relative_bias: bool  # a table [heads, distances], centred on a distance of 0

    @staticmethod
    def described(roles: Roles, attributes: Attributes, width: int) -> "Attention":
        """`width` is the output's."""
        heads = attributes["num_heads"]
        return Attention(heads, width // heads, attributes["scale"], "mask" in roles, "relative_bias" in roles)

    @staticmethod
    def of(node: gs.Node) -> "Attention":
        return Attention.described(operands(node), node.attrs, node.outputs[0].shape[-1])

    @property
    def width(self) -> int:
        """Of the output."""
        return self.heads * self.head_size

    @property
    def projected_heads(self) -> int:
        """Those of Q, K and V together."""
        return 3 * self.heads


def limit(node: gs.Node) -> str | None:
    return f"its heads are wider than {MAX_HEAD_SIZE}" if Attention.of(node).head_size > MAX_HEAD_SIZE else None
