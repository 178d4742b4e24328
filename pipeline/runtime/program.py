"""What a backend gives a session to run."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from pipeline.runtime import cuda

Shape = tuple[int, ...]
Shapes = tuple[Shape, ...]

CACHED_SHAPES = 4096


class ByShapes[Known](dict[Shapes, Known]):
    """A cache that starts afresh when it is full. A method's lru_cache would keep its owner's GPU memory alive."""

    def __setitem__(self, shapes: Shapes, value: Known) -> None:
        if len(self) >= CACHED_SHAPES:
            self.clear()
        super().__setitem__(shapes, value)


class Program(Protocol):
    """Work on the GPU, over dense, aligned buffers. One caller at a time, with the device's context current."""

    inputs: dict[str, np.dtype]
    outputs: dict[str, np.dtype]

    def output_shapes(self, shapes: Shapes) -> Shapes: ...

    def enqueue(self, shapes: Shapes, addresses: Sequence[int], stream: int, replay: bool = True) -> None:
        """Addresses are the inputs', then the outputs'. Without `replay` no graph is used, so a caller can capture."""


def offsets_of(shapes: Shapes, dtypes: Sequence[np.dtype]) -> list[int]:
    """Where each tensor starts in one buffer, then where the last ends."""
    offsets = [0]
    for shape, dtype in zip(shapes, dtypes, strict=True):
        offsets.append(offsets[-1] + cuda.aligned(math.prod(shape) * dtype.itemsize))
    return offsets
