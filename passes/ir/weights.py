"""The weights that fusion makes, each with the record of where it came from."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir import budget
from pipeline.passes.ir.rewrite import require

COPY = "copy"


@dataclass(frozen=True)
class Origin:
    sources: tuple[str, ...]  # names in the original file
    transform: str


class Ledger:
    def __init__(self) -> None:
        self._origins: dict[str, Origin] = {}
        self._derived: dict[tuple, gs.Constant] = {}

    def origin(self, tensor: gs.Constant) -> Origin:
        return self._origins.get(tensor.name) or Origin((tensor.name,), COPY)

    def derive(
        self, sources: Sequence[gs.Constant], transform: str, compute: Callable[..., np.ndarray], detail: object = None
    ) -> gs.Constant:
        """`compute` of the sources' values. Layers that share their weights get the same tensor back."""
        origins = tuple(map(self.origin, sources))
        if (key := (origins, transform, detail)) not in self._derived:
            steps = [*dict.fromkeys(origin.transform for origin in origins), transform]
            tensor = gs.Constant(f"weight@{len(self._derived)}", compute(*(source.values for source in sources)))
            is_view = any(np.may_share_memory(tensor.values, source.values) for source in sources)
            require(is_view or budget.take(tensor.values.nbytes), budget.SPENT)
            names = tuple(dict.fromkeys(name for origin in origins for name in origin.sources))
            self._origins[tensor.name] = Origin(names, ", ".join(step for step in steps if step != COPY) or COPY)
            self._derived[key] = tensor
        return self._derived[key]

    def computed(self, sources: Sequence[gs.Constant], transform: str, values: np.ndarray) -> gs.Constant:
        """Values that a probe worked out from these sources."""
        digest = hashlib.sha256(np.ascontiguousarray(values).data).digest()
        return self.derive(sources, transform, lambda *_: values, (values.shape, digest))

    def zeros(self, width: int) -> gs.Constant:
        return self.derive([], "zeros", lambda: np.zeros(width, np.float32), width)

    def vector(self, tensor: gs.Constant, shape: tuple[int, ...], role: str) -> gs.Constant:
        """A constant that is broadcast along the last axis of `shape`, as a plain vector."""
        values, width = tensor.values, shape[-1]
        require(values.dtype == np.float32, f"its {role} is {values.dtype}, not float32")
        along_last = (
            values.ndim <= len(shape) and values.size == (values.shape or (1,))[-1] and values.size in (1, width)
        )
        require(along_last, f"its {role} has shape {list(values.shape)}, not [{width}]")
        if values.shape == (width,):
            return tensor
        return self.derive([tensor], f"broadcast to [{width}]", lambda v: np.resize(v, width), width)
