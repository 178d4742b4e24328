"""Learns what a part of the graph does by evaluating it at a few sizes.

A probe keeps the graph as it was when the probe was made, and knows tensors by name. It tells *activations*, which
carry the model's own data, from *side inputs*: constants, shapes, masks and positions.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir import budget
from pipeline.passes.ir.graph import READS_ONLY_SHAPE
from pipeline.passes.ir.model import constants
from pipeline.passes.ir.rewrite import Declined, require
from pipeline.passes.probing.nodes import FrozenNode, TensorType
from pipeline.plugins.dtypes import dtype_of

MAX_BYTES = 2**29  # in a tensor that a probe evaluates
BATCHES, LENGTHS = (3, 2), (7, 11)  # of the two samples: primes, so that a size shows what it is a multiple of
WORTH_CHECKING = 8192  # the length up to which positions are checked, if the model names none
_LARGE_BYTES = 2**24
_SMALL_ELEMENTS = 16  # such values may be shapes, so they are always worked out
_MIXES_VALUES = {"MatMul", "Gemm", "Einsum", "Conv", "LayerNormalization", "Softmax", "Attention"}
_RANDOM = ("Random", "Bernoulli", "Multinomial")

type Overrides = Mapping[str, np.ndarray]  # values to assume for some tensors, by name


def _identity(value: np.ndarray | None) -> Hashable:
    if value is None:
        return None
    return (value.dtype, value.shape, value.tobytes()) if value.size <= _SMALL_ELEMENTS else id(value)


def require_modest(shape: tuple[int, ...], itemsize: int = 4) -> None:
    require(math.prod(shape) * itemsize <= MAX_BYTES, f"checking it takes a tensor of more than {MAX_BYTES >> 20} MiB")


def kept(values: np.ndarray) -> np.ndarray:
    """The values as a probe stores them. Long masks are large, but each query has the same row."""
    stored = values
    if values.nbytes > _LARGE_BYTES and values.ndim > 1 and (values == values[..., :1, :]).all():
        stored = values[..., :1, :].copy()
    require(budget.take(stored.nbytes), budget.SPENT)
    return values if stored is values else np.broadcast_to(stored, values.shape)


class Probe:
    def __init__(self, graph: gs.Graph, worth_checking: int = WORTH_CHECKING) -> None:
        self.graph, self.worth_checking = graph, worth_checking
        self.longest: int | None = None  # that the fused nodes allow, once one of them sets a limit
        self.nodes = [FrozenNode.of(node, graph.opset) for node in graph.nodes]
        self.producers = {name: node for node in self.nodes for name in node.outputs}
        self.constants = {tensor.name: tensor.values for tensor in constants(graph)}
        self._inputs = {tensor.name: tensor for tensor in graph.inputs}
        self._order = {name: index for index, node in enumerate(self.nodes) for name in node.outputs}
        self._looked_up: set[str] = set()
        self._cache: dict[Hashable, Any] = {}

        # For each tensor, the graph inputs on whose values it depends.
        self.source_names = {name: frozenset([name]) for name in self._inputs}
        self.activations = {t.name for t in graph.inputs if len(t.shape or ()) > 2 and dtype_of(t) == np.float32}
        for node in self.nodes:
            read = () if node.op in READS_ONLY_SHAPE else node.inputs
            sources = frozenset().union(*(self.source_names.get(name, ()) for name in read))
            table = self.constants.get(node.inputs[0]) if node.op == "Gather" else None
            looks_up = bool(sources) and table is not None and table.dtype.kind == "f"
            self._looked_up.update(sources if looks_up else ())
            opaque = node.op.startswith(_RANDOM) or node.has_subgraphs
            mixes = bool(sources) and node.op in _MIXES_VALUES
            self.source_names.update(dict.fromkeys(node.outputs, sources))
            if looks_up or opaque or mixes or not self.activations.isdisjoint(read):
                self.activations.update(filter(None, node.outputs))
        self.samples = list(dict.fromkeys(map(self.at, BATCHES, LENGTHS)))

    def is_activation(self, tensor: gs.Tensor) -> bool:
        return tensor.name in self.activations

    def is_looked_up(self, tensor: gs.Tensor) -> bool:
        """Whether this graph input indexes an embedding table."""
        return tensor.name in self._looked_up

    def order(self, tensor: gs.Tensor) -> int:
        """Where the tensor's producer stands among the graph's nodes."""
        return self._order.get(tensor.name, -1)

    def sources(self, *tensors: gs.Tensor) -> list[gs.Variable]:
        """The graph inputs on whose values these tensors depend."""
        names = frozenset().union(*(self.source_names.get(tensor.name, ()) for tensor in tensors))
        return [tensor for name, tensor in self._inputs.items() if name in names]

    def bypass(self, y: gs.Tensor, x: gs.Tensor) -> None:
        """Notes that y is always x, so that data of any shape passes from one to the other."""
        identity = gs.Node("Identity", inputs=[gs.Variable(x.name)], outputs=[gs.Variable(y.name)])
        self.producers[y.name] = FrozenNode.of(identity, self.graph.opset)

    def once(self, key: Hashable, work: Callable[[], Any]) -> Any:
        """Layers repeat one another, so most questions have been asked before."""
        if key not in self._cache:
            budget.check_time()
            self._cache[key] = work()
        return self._cache[key]

    def at(self, batch: int, sequence: int) -> "Sample":
        """The graph at these sizes, as far as its inputs leave them free."""
        types: dict[str, TensorType | None] = {}
        for tensor in self._inputs.values():
            free = (batch, sequence, sequence)
            declared = tensor.shape if tensor.shape is not None else [None, None]
            shape = [d if isinstance(d, int) and d > 0 else free[min(axis, 2)] for axis, d in enumerate(declared)]
            types[tensor.name] = TensorType(dtype_of(tensor), tuple(shape))
        return self.once(tuple(types.items()), lambda: Sample(self, types))

    def noise(self, shape: tuple[int, ...], reach: float = 2) -> np.ndarray:
        """Evenly spread over [-reach, reach]."""
        require_modest(shape)

        def draw() -> np.ndarray:
            return kept((np.random.default_rng(0).random(shape, np.float32) * 2 - 1) * np.float32(reach))

        return self.once(("noise", shape, reach), draw)

    def run(self, node: FrozenNode, values: list[np.ndarray | None]) -> list[np.ndarray]:
        # The inputs are stored too: their ids must not pass to other arrays.
        key = ("run", node.serialised, *map(_identity, values))
        return self.once(key, lambda: (list(map(kept, node.run(values))), values))[0]


@dataclass(eq=False)
class Sample:
    """The graph at one batch size and length: every tensor's type and shape, and the values of the small ones."""

    probe: Probe
    types: dict[str, TensorType | None]

    def __post_init__(self) -> None:
        probe = self.probe
        self.types |= {name: TensorType(values.dtype, values.shape) for name, values in probe.constants.items()}
        self.small_values = {name: v for name, v in probe.constants.items() if v.size <= _SMALL_ELEMENTS}
        for node in probe.nodes:
            types, values = list(map(self.types.get, node.inputs)), list(map(self.small_values.get, node.inputs))
            if not all(each or not name for each, name in zip(types, node.inputs, strict=True)):
                continue
            key = (node.serialised, *types, *(value is not None and value.tobytes() for value in values))
            output_types, output_values = probe.once(key, lambda: self._advance(node, types, values))  # noqa: B023
            self.types.update(zip(node.outputs, output_types, strict=True))
            self.small_values.update(zip(node.outputs, output_values, strict=False))
        self.types.pop("", None)

    @staticmethod
    def _advance(
        node: FrozenNode, types: list[Any], values: list[Any]
    ) -> tuple[list[TensorType | None], list[np.ndarray]]:
        output_types = node.infer(types, values)
        if node.op in READS_ONLY_SHAPE:
            return output_types, [node.measure(types[0].shape)]
        has_values = all(value is not None or each is None for value, each in zip(values, types, strict=True))
        is_small = all(each and math.prod(each.shape) <= _SMALL_ELEMENTS for each in output_types)
        if has_values and is_small and not node.op.startswith(_RANDOM):
            try:
                return output_types, node.run(values)
            except Declined:
                pass
        return output_types, []

    def type(self, tensor: gs.Tensor) -> TensorType:
        if isinstance(tensor, gs.Constant):
            return TensorType(tensor.values.dtype, tensor.values.shape)
        if not (inferred := self.types.get(tensor.name)):
            raise Declined(f"the shape of '{tensor.name}' does not follow from the inputs' shapes")
        return inferred

    def shape(self, tensor: gs.Tensor) -> tuple[int, ...]:
        return self.type(tensor).shape

    def value(self, tensor: gs.Tensor, overrides: Overrides | None = None) -> np.ndarray:
        """The tensor's value under the overrides. It must depend on no other input."""
        if isinstance(tensor, gs.Constant):
            return tensor.values
        values = dict(overrides or {})

        def value_of(name: str) -> np.ndarray | None:
            return values.get(name, self.small_values.get(name, self.probe.constants.get(name)))

        def missing_inputs(name: str) -> Iterator[str]:
            require(name in self.probe.producers, f"it depends on the values of '{name}'")
            dtype, shape = self.type(gs.Variable(name))
            require(not dtype.hasobject, "it depends on strings")
            require_modest(shape, dtype.itemsize)
            return (read for read in self.probe.producers[name].inputs if read and value_of(read) is None)

        waiting = [tensor.name]
        while (result := value_of(tensor.name)) is None:
            if missing := next(missing_inputs(waiting[-1]), None):
                waiting.append(missing)
            else:
                node = self.probe.producers[waiting.pop()]
                outputs = self.probe.run(node, list(map(value_of, node.inputs)))
                values.update(zip(filter(None, node.outputs), outputs, strict=True))
        return result
