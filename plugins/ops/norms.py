"""A norm, described apart from the op that carries it and from any residual before it."""

from dataclasses import dataclass
from typing import Any

import onnx_graphsurgeon as gs

from pipeline.plugins.ops.traits import Attribute, operands


@dataclass(frozen=True)
class NormKind:
    centres: bool  # whether it takes away each row's mean, and so ignores a shift of the whole row


KINDS = {"layer": NormKind(centres=True), "rms": NormKind(centres=False)}
ATTRIBUTES = {"epsilon": Attribute(1e-12), "norm": Attribute("layer", KINDS, added_later=True)}


@dataclass(frozen=True)
class Norm:
    """gamma * normalised(x) + beta, along the last axis. A model with no beta has zeros."""

    kind: str
    epsilon: float
    gamma: gs.Constant
    beta: gs.Constant

    @staticmethod
    def of(node: gs.Node) -> "Norm":
        """Of a node whose op `normalises`."""
        weights = operands(node)
        return Norm(node.attrs["norm"], node.attrs["epsilon"], weights["gamma"], weights["beta"])

    @property
    def centres(self) -> bool:
        return KINDS[self.kind].centres

    @property
    def attributes(self) -> dict[str, Any]:
        """For a node that has the weights folded in."""
        return {"norm": self.kind, "epsilon": self.epsilon}

    @property
    def arguments(self) -> dict[str, Any]:
        """For a node that applies the whole norm."""
        return {**self.attributes, "gamma": self.gamma, "beta": self.beta}
