"""What a planner knows about a node."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pipeline.plugins.architecture import Architecture
from pipeline.plugins.kernels.configs import Heads
from pipeline.plugins.launches.tiles import Choose
from pipeline.plugins.ops.attention import Attention
from pipeline.plugins.ops.norms import KINDS
from pipeline.plugins.plan import Buffer, Expr, Launch


@dataclass(frozen=True)
class Call:
    inputs: Mapping[str, Buffer]  # by role
    y: Buffer
    copy: Buffer | None  # of y, in 8 bits
    attributes: Mapping[str, Any]
    target: Architecture
    max_rows: int  # in any profile: variants for larger shapes are left out
    max_sequence: int
    statistics: Mapping[str, Buffer]  # of the operands, or of `y`, that are a deferred norm's sum
    choose: Choose
    early: bool  # whether an earlier plugin has waited for the weights and the layout
    heads: Heads | None = None  # of a QKV projection whose epilogue is to prepare them

    @property
    def attention(self) -> Attention:
        """Of an op that attends."""
        return Attention.described(self.inputs, self.attributes, self.y.width)

    @property
    def centres_sum(self) -> bool:
        """Whether it writes a sum for a norm that takes away the mean."""
        return "sum_norm" in self.attributes and KINDS[self.attributes["sum_norm"]].centres

    def buffers(self, *roles: str) -> dict[str, Buffer | None]:
        """Kernel arguments named after roles. An absent operand is None, and its code is compiled out."""
        return {role: self.inputs.get(role) for role in roles}

    def scale_for(self, y: Buffer | None) -> Buffer | None:
        """The `y_scale` of a kernel that writes this buffer: see kernels/common/quantising.py."""
        return self.inputs.get("y_scale_zero_point") or self.inputs["y_scale"] if y and y.dtype.itemsize == 1 else None

    def changed(self, y: Buffer | None = None, **inputs: Buffer) -> "Call":
        return replace(self, inputs={**self.inputs, **inputs}, y=y or self.y)


def only(when: Expr, launches: Iterable[Launch]) -> list[Launch]:
    return [replace(launch, when=when & launch.when) for launch in launches]
