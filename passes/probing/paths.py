"""Follows the model's data through ops of given kinds, so that a probe can then tell what they add up to."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import producer
from pipeline.passes.ir.rewrite import Declined, require
from pipeline.passes.probing.probe import Probe, Sample

# Ops that only rearrange their first input.
MOVES = frozenset({"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather", "Identity"})
_MAX_NODES = 32


@dataclass(frozen=True)
class Path:
    """The nodes between `start` and `end`, and the plumbing that they read."""

    start: gs.Tensor
    end: gs.Tensor
    nodes: list[gs.Node]
    plumbing: list[gs.Tensor]

    def apply(self, sample: Sample, data: np.ndarray, given: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        return sample.value(self.end, {**(given or {}), self.start.name: data})


def paths_to(probe: Probe, end: gs.Tensor, through: Collection[str], branching: bool = False) -> Iterator[Path]:
    """Each path from one activation to `end`, shortest first. Unless branching, a node reads the data once."""
    front = {end.name: end}
    nodes: list[gs.Node] = []
    plumbing: list[gs.Tensor] = []
    while len(nodes) <= _MAX_NODES:
        # Stepping back from the latest tensor first lets branches meet.
        latest = max(front.values(), key=probe.position)
        if len(front) == 1:
            yield Path(latest, end, list(nodes), list(plumbing))
        node = producer(latest)
        if node is None or node.op not in through or node.domain:
            return
        data = [tensor for tensor in node.inputs if probe.is_activation(tensor)]
        if not data or (len(data) > 1 and not branching):
            return
        del front[latest.name]
        front |= {tensor.name: tensor for tensor in data}
        nodes.append(node)
        plumbing += [tensor for tensor in node.inputs if tensor.name and not probe.is_activation(tensor)]


def longest_path_to(probe: Probe, end: gs.Tensor, through: Collection[str], branching: bool = False) -> Path:
    return list(paths_to(probe, end, through, branching))[-1]


def close(found: np.ndarray, wanted: np.ndarray, tolerance: float = 1e-5) -> bool:
    return found.shape == wanted.shape and bool((np.abs(found - wanted) <= tolerance * (1 + np.abs(wanted))).all())


def mask_of(probe: Probe, path: Path) -> gs.Tensor | None:
    """The [batch, sequence] tensor that alone steers the path, if any input does."""
    sources, sample = probe.sources(*path.plumbing), probe.samples[0]
    if not sources:
        return None
    require(len(sources) == 1, f"its mask depends on several inputs: {', '.join(t.name for t in sources)}")
    mask = sources[0]
    require(len(sample.shape(mask)) == 2, f"its mask '{mask.name}' is not one value for each token")
    if not probe.is_looked_up(mask):
        return mask
    # The export works the mask out from the ids: take the last [batch, sequence] step of that.
    trail = [next(tensor for tensor in path.plumbing if probe.sources(tensor))]
    while (node := producer(trail[-1])) is not None:
        trail.append(next(tensor for tensor in node.inputs if probe.sources(tensor)))
    for tensor in trail[:-1]:
        if sample.shape(tensor) == sample.shape(mask) and sample.kind(tensor)[0].kind in "bi":
            return tensor
    raise Declined(f"its mask is worked out from '{mask.name}' in a way that is not plain padding")


def trials(probe: Probe, sample: Sample, mask: gs.Tensor | None) -> Iterator[tuple[np.ndarray | None, dict]]:
    """Each test mask as booleans, and the values to give for it."""
    if mask is None:
        yield None, {}
        return
    dtype, shape = sample.kind(mask)
    for values in probe.masks(shape, dtype):
        yield values != 0, {mask.name: values}
