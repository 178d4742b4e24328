"""A row of plugin nodes as a program, taken through the calls that TensorRT makes."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.plugins.dtypes import dtype_of
from pipeline.plugins.native import host
from pipeline.runtime import cuda
from pipeline.runtime.blueprint import Blueprint
from pipeline.runtime.graphs import Graph, GraphCache
from pipeline.runtime.program import CACHED_SHAPES, ByShapes, Shapes, offsets_of

_SHORTEST_GRAPH = 4  # nodes


def _within(shapes: Shapes, largest: Shapes) -> bool:
    return all(size <= most for pair in zip(shapes, largest, strict=True) for size, most in zip(*pair, strict=True))


class Chain:
    """Runs as one CUDA graph when the same buffers come back.

    With other buffers, the nodes that touch them are enqueued anew and only the rows between replay as graphs.
    """

    def __init__(
        self,
        library: host.Library,
        nodes: Sequence[gs.Node],
        inputs: Sequence[gs.Tensor],
        outputs: Sequence[gs.Tensor],
        device: cuda.Device,
    ) -> None:
        self.inputs = {tensor.name: dtype_of(tensor) for tensor in inputs}
        self.outputs = {tensor.name: dtype_of(tensor) for tensor in outputs}
        self._library, self._device, self._output_tensors = library, device, outputs
        self._blueprint = blueprint = Blueprint(library, nodes, inputs)
        self._plugins = [plugin.reloaded().attached() for plugin in blueprint.plugins]
        self.output_shapes = functools.lru_cache(CACHED_SHAPES)(
            lambda shapes: tuple(blueprint.shape_of(tensor, shapes) for tensor in outputs)
        )

        self._addresses = np.zeros(len(blueprint.slots), np.uint64)
        self._steps = np.zeros(len(nodes), host.STEP)
        self._steps["plugin"] = [plugin.runtime for plugin in self._plugins]
        self._steps["tensors"] = blueprint.descriptors.ctypes.data + blueprint.starts[:-1] * host.TENSOR.itemsize
        self._steps["addresses"] = self._addresses.ctypes.data + blueprint.starts[:-1] * self._addresses.itemsize
        self._steps["inputs"] = np.diff(blueprint.starts) - 1
        self._first_step = self._steps.ctypes.data

        ends = [*self.inputs, *self.outputs]
        self._bound = [(slot, ends.index(t.name)) for slot, t in enumerate(blueprint.slots) if t.name in ends]
        inner = [not any(t.name in ends for t in (*node.inputs, *node.outputs)) for node in nodes]
        rows = [(is_inner, len(list(group))) for is_inner, group in itertools.groupby(inner)]
        firsts = itertools.accumulate((count for _, count in rows), initial=0)
        self._rows = [
            (first, count, is_inner and count >= _SHORTEST_GRAPH)
            for first, (is_inner, count) in zip(firsts, rows, strict=False)
        ]

        weights = {tensor.name: tensor.values for tensor in blueprint.slots if isinstance(tensor, gs.Constant)}
        offsets = offsets_of(tuple(v.shape for v in weights.values()), [v.dtype for v in weights.values()])
        self._weights = cuda.Memory(device, offsets[-1])
        for offset, values in zip(offsets, weights.values(), strict=False):
            self._weights.upload(offset, values)
        cuda.synchronize(0)  # a copy from pageable memory may return early
        self._point({name: self._weights.address + offset for name, offset in zip(weights, offsets, strict=False)})
        self._largest: list[Shapes] = []  # there is room for each, and for whatever lies within one
        self._shapes: Shapes | None = None
        self._fitting = ByShapes[None]()  # some shapes that there is room for

    def _point(self, addresses: dict[str, int]) -> None:
        for slot, tensor in enumerate(self._blueprint.slots):
            self._addresses[slot] = addresses.get(tensor.name, self._addresses[slot])

    def reserve(self, *wanted: Shapes) -> None:
        """Makes room for each of these shapes and all smaller ones."""
        if new := [shapes for shapes in wanted if not any(_within(shapes, old) for old in self._largest)]:
            largest = [*(old for old in self._largest if not any(_within(old, shapes) for shapes in new)), *new]
            offsets, workspaces, end = self._blueprint.place(largest, self._output_tensors)
            self._memory = cuda.garbage(self._device, end)  # TensorRT clears no memory, so no kernel may count on zeros
            self._point({name: self._memory.address + offset for name, offset in offsets.items()})
            self._steps["workspace"] = [self._memory.address + offset for offset in workspaces]
            self._largest = largest
            self._whole_graphs: GraphCache[Graph] = GraphCache()
            self._inner_graphs: GraphCache[dict[int, Graph]] = GraphCache()
        for shapes in wanted:
            self._fitting[shapes] = None

    def _enqueue(self, first: int, count: int, stream: int) -> None:
        self._library.enqueue(self._first_step + first * host.STEP.itemsize, count, stream)

    def _graph_of(self, first: int, count: int) -> Graph:
        return Graph(self._device, self._library, functools.partial(self._enqueue, first, count))

    def _bind(self, shapes: Shapes, addresses: Sequence[int]) -> None:
        if shapes != self._shapes:
            self._blueprint.descriptors["dims"]["sizes"] = self._blueprint.sizes(shapes)
            self._steps["shape_changed"], self._shapes = 1, shapes
        for slot, index in self._bound:
            self._addresses[slot] = addresses[index]

    def enqueue(self, shapes: Shapes, addresses: Sequence[int], stream: int, replay: bool = True) -> None:
        def build_whole() -> Graph:
            self._bind(shapes, addresses)
            return self._graph_of(0, len(self._steps))

        def build_inner() -> dict[int, Graph]:
            return {first: self._graph_of(first, count) for first, count, replayed in self._rows if replayed}

        if shapes not in self._fitting:
            self.reserve(shapes)
        replay = replay and self._library.builds_graphs
        if replay and (whole := self._whole_graphs.get((shapes, *addresses), build_whole)):
            whole.launch(stream)
            return
        self._bind(shapes, addresses)
        inner = self._inner_graphs.get(shapes, build_inner) if replay else None
        for first, count, replayed in self._rows if inner else [(0, len(self._steps), False)]:
            if inner and replayed:
                inner[first].launch(stream)
            else:
                self._enqueue(first, count, stream)

    def seconds_by_node(self, stream: int, repeats: int = 8) -> dict[str, float]:
        """Each node alone, with warm caches, on the buffers of the last run that was not a replay."""

        def repeat(index: int, onto: int) -> None:
            for _ in range(repeats):
                self._enqueue(index, 1, onto)

        times = {}
        for index, node in enumerate(self._blueprint.nodes):
            self._enqueue(index, 1, stream)
            if self._library.builds_graphs:
                taken = Graph(self._device, self._library, functools.partial(repeat, index)).seconds(stream)
            else:
                taken = cuda.seconds(self._device, functools.partial(repeat, index, stream), stream)
            times[node.name] = taken / repeats
        return times
