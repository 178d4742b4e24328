"""The build phase of a row of plugin nodes. It needs no GPU."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.plugins.codegen.encoding import FIELDS
from pipeline.plugins.dtypes import SPELLINGS, dtype_of
from pipeline.plugins.errors import BertfuseError
from pipeline.plugins.native import host
from pipeline.plugins.plan import Code, Expr
from pipeline.runtime import cuda
from pipeline.runtime.program import Shapes


class Blueprint:
    """The plugins, and every tensor's shape in terms of the inputs'."""

    def __init__(self, library: host.Library, nodes: Sequence[gs.Node], inputs: Sequence[gs.Tensor]) -> None:
        self.nodes = nodes
        self.slots = [tensor for node in nodes for tensor in (*node.inputs, *node.outputs)]
        self.starts = np.cumsum([0, *(len(node.inputs) + 1 for node in nodes)])
        self.shapes = {t.name: tuple(map(Expr.of, t.shape)) for t in self.slots if isinstance(t, gs.Constant)}
        for index, tensor in enumerate(inputs):
            self.shapes[tensor.name] = tuple(Expr(Code.DIMENSION, (index, axis)) for axis in range(len(tensor.shape)))
        self.plugins = []
        for node in nodes:
            plugin = library.create(node.op, {name: node.attrs[name].values for name in FIELDS}).clone()
            *given, wanted = (SPELLINGS[dtype_of(tensor)].tensorrt for tensor in (*node.inputs, *node.outputs))
            if plugin.output_type(given) != wanted:
                raise BertfuseError(f"the plugin '{node.name}' and the graph disagree on its output's type")
            self.shapes[node.outputs[0].name] = plugin.output_shape([self.shapes[t.name] for t in node.inputs])
            self.plugins.append(plugin)

        # Few dimensions are distinct. `_which` tells which of them each dimension of each slot is.
        distinct = {Expr.of(0): 0}
        self._which = np.zeros((len(self.slots), host.MAX_RANK), int)
        self.descriptors = np.zeros(len(self.slots), host.TENSOR)
        for row, descriptor, tensor in zip(self._which, self.descriptors, self.slots, strict=True):
            shape = self.shapes[tensor.name]
            row[: len(shape)] = [distinct.setdefault(size, len(distinct)) for size in shape]
            descriptor["dims"]["rank"], descriptor["type"] = len(shape), SPELLINGS[dtype_of(tensor)].tensorrt
        self._distinct = list(distinct)

    def sizes(self, shapes: Shapes) -> np.ndarray:
        return np.array([size.evaluate(shapes) for size in self._distinct])[self._which]

    def shape_of(self, tensor: gs.Tensor, shapes: Shapes) -> tuple[int, ...]:
        return tuple([size.evaluate(shapes) for size in self.shapes[tensor.name]])

    def configure(self, largest: Shapes) -> list[int]:
        """Returns the size of each plugin's workspace."""
        tensors = np.zeros(len(self.slots), host.DYNAMIC_TENSOR)
        least, most = self.sizes(tuple((1,) * len(shape) for shape in largest)), self.sizes(largest)
        tensors["tensor"] = self.descriptors
        tensors["tensor"]["dims"]["sizes"] = np.where(least == most, most, -1)
        for bound, sizes in (("min", least), ("max", most), ("opt", most)):
            tensors[bound]["rank"], tensors[bound]["sizes"] = self.descriptors["dims"]["rank"], sizes
        spans = zip(self.plugins, self.starts, self.starts[1:], strict=False)
        return [plugin.configure(tensors[start:end]) for plugin, start, end in spans]

    def place(self, largest: Sequence[Shapes], outputs: Sequence[gs.Tensor]) -> tuple[dict[str, int], list[int], int]:
        """Offsets for the inner tensors and the workspaces, and the room for all.

        Each gets the most that it needs at any of these shapes. Memory is reused right after its last reader.
        """
        last_read = {tensor.name: index for index, node in enumerate(self.nodes) for tensor in node.inputs}
        taken: list[tuple[int, int, int]] = []  # start, end, last reader

        def take(size: int, now: int, until: int) -> int:
            at, size = 0, cuda.aligned(size)
            for start, end, _ in sorted(entry for entry in taken if entry[2] >= now):
                if start - at >= size:
                    break
                at = max(at, end)
            taken.append((at, at + size, until))
            return at

        offsets, workspaces = {}, []
        needs = [max(sizes) for sizes in zip(*map(self.configure, largest), strict=True)]
        for index, (node, workspace) in enumerate(zip(self.nodes, needs, strict=True)):
            y = node.outputs[0]
            if not any(y is output for output in outputs):
                size = max(math.prod(self.shape_of(y, shapes)) for shapes in largest) * dtype_of(y).itemsize
                offsets[y.name] = take(size, index, last_read.get(y.name, index))
            workspaces.append(take(workspace, index, index))
        return offsets, workspaces, max(end for _, end, _ in taken)
