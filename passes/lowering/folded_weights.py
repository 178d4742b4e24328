"""Weights that lowering works out from other weights."""

from collections.abc import Callable

import numpy as np
import onnx_graphsurgeon as gs


class FoldedWeights:
    """Makes each folded weight once, so that layers that share weights go on sharing them."""

    def __init__(self, label: str = "") -> None:
        self._label = label  # keeps its names apart from those of another
        self._made: dict[tuple[str, ...], gs.Constant] = {}

    def __call__(self, compute: Callable[..., np.ndarray], *sources: gs.Constant) -> gs.Constant:
        if (key := (compute.__name__, *(source.name for source in sources))) not in self._made:
            name = f"{sources[0].name}@{self._label}{compute.__name__}{len(self._made)}"
            self._made[key] = gs.Constant(name, compute(*(source.values for source in sources)))
        return self._made[key]
