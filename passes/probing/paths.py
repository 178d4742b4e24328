"""Follows the model's data back through chosen ops, so that a probe can then tell what they add up to."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import producer
from pipeline.passes.probing.probe import Overrides, Probe, Sample

_MAX_NODES = 48


@dataclass(frozen=True)
class Path:
    """The nodes between two activations, and the constants, shapes, masks and positions that they read."""

    start: gs.Tensor
    end: gs.Tensor
    nodes: list[gs.Node]
    side_inputs: list[gs.Tensor]

    @property
    def tensors(self) -> list[gs.Tensor]:
        """All that its nodes write or read, less its start."""
        return [*self.side_inputs, *(tensor for node in self.nodes for tensor in node.outputs)]

    def apply(self, sample: Sample, data: np.ndarray, overrides: Overrides | None = None) -> np.ndarray:
        return sample.value(self.end, {**(overrides or {}), self.start.name: data})


def paths_to(probe: Probe, end: gs.Tensor, through: Collection[str], branching: bool = False) -> Iterator[Path]:
    """Each path from one activation to `end`, shortest first. Unless branching, a node reads the data once."""
    front = {end.name: end}
    nodes: list[gs.Node] = []
    side_inputs: list[gs.Tensor] = []
    while len(nodes) <= _MAX_NODES:
        # Stepping back from the latest tensor first lets branches meet.
        latest = max(front.values(), key=probe.order)
        if len(front) == 1:
            yield Path(latest, end, list(nodes), list(side_inputs))
        node = producer(latest)
        if node is None or node.op not in through or node.domain:
            return
        data = [tensor for tensor in node.inputs if probe.is_activation(tensor)]
        if not data or (len(data) > 1 and not branching):
            return
        del front[latest.name]
        front |= {tensor.name: tensor for tensor in data}
        nodes.append(node)
        side_inputs += [tensor for tensor in node.inputs if tensor.name and not probe.is_activation(tensor)]


def longest_path_to(probe: Probe, end: gs.Tensor, through: Collection[str], branching: bool = False) -> Path:
    return list(paths_to(probe, end, through, branching))[-1]


def close(actual: np.ndarray, expected: np.ndarray, unit: float = 1) -> bool:
    """Equal but for FP32's rounding, in sums whose terms are about `unit` large."""
    return actual.shape == expected.shape and bool((abs(actual - expected) <= 1e-5 * (unit + abs(expected))).all())
