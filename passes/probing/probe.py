"""Learns what a part of the graph does by evaluating it at a few sizes.

A probe keeps the graph as it was when the probe was made, and knows tensors by name.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir import budget
from pipeline.passes.ir.graph import READS_ONLY_SHAPE, longest_sequence
from pipeline.passes.ir.model import constants
from pipeline.passes.ir.rewrite import Declined, require
from pipeline.passes.probing.steps import Kind, Step
from pipeline.plugins.dtypes import dtype_of

MAX_BYTES = 2**29  # in a tensor that a probe evaluates
_LARGE = 2**24  # bytes
_SMALL = 16  # elements: such values may be shapes, so they are always worked out
_LONGEST_UNBOUNDED = 4096
_MIXES_VALUES = {"MatMul", "Gemm", "Einsum", "Conv", "LayerNormalization", "Softmax", "Attention"}
_RANDOM = ("Random", "Bernoulli", "Multinomial")


def _identity(value: np.ndarray | None) -> Hashable:
    if value is None:
        return None
    return (value.dtype, value.shape, value.tobytes()) if value.size <= _SMALL else id(value)


def require_modest(shape: tuple[int, ...], itemsize: int = 4) -> None:
    require(math.prod(shape) * itemsize <= MAX_BYTES, f"checking it takes a tensor of more than {MAX_BYTES >> 20} MiB")


def kept(values: np.ndarray) -> np.ndarray:
    """The values as a probe stores them. Long masks are large, but each query has the same row."""
    stored = values
    if values.nbytes > _LARGE and values.ndim > 1 and (values == values[..., :1, :]).all():
        stored = values[..., :1, :].copy()
    require(budget.take(stored.nbytes), budget.SPENT)
    return values if stored is values else np.broadcast_to(stored, values.shape)


class Probe:
    def __init__(self, graph: gs.Graph) -> None:
        self.graph = graph
        self.steps = [Step.of(node, graph.opset) for node in graph.nodes]
        self.maker = {name: step for step in self.steps for name in step.outputs}
        self.constants = {tensor.name: tensor.values for tensor in constants(graph)}
        self._inputs = {tensor.name: tensor for tensor in graph.inputs}
        self._positions = {name: index for index, step in enumerate(self.steps) for name in step.outputs}
        self._looked_up: set[str] = set()
        self._memory: dict[Hashable, Any] = {}

        # The graph inputs on whose values each tensor depends, and the tensors that carry the model's own data.
        self._sources = {name: frozenset([name]) for name in self._inputs}
        self._activations = {t.name for t in graph.inputs if len(t.shape or ()) > 2 and dtype_of(t) == np.float32}
        for step in self.steps:
            read = () if step.op in READS_ONLY_SHAPE else step.inputs
            sources = frozenset().union(*(self._sources.get(name, ()) for name in read))
            table = self.constants.get(step.inputs[0]) if step.op == "Gather" else None
            looks_up = bool(sources) and table is not None and table.dtype.kind == "f"
            self._looked_up.update(sources if looks_up else ())
            opaque = step.op.startswith(_RANDOM) or step.has_subgraphs
            self._sources.update(dict.fromkeys(step.outputs, sources))
            if looks_up or opaque or step.op in _MIXES_VALUES or not self._activations.isdisjoint(read):
                self._activations.update(filter(None, step.outputs))
        self.samples = list(dict.fromkeys([self.at(3, 7), self.at(2, 11)]))

    def is_activation(self, tensor: gs.Tensor) -> bool:
        """False for plumbing: constants, shapes, masks and positions."""
        return tensor.name in self._activations

    def is_looked_up(self, tensor: gs.Tensor) -> bool:
        """Whether this graph input indexes an embedding table."""
        return tensor.name in self._looked_up

    def position(self, tensor: gs.Tensor) -> int:
        """Where the tensor's producer stands in the graph's order."""
        return self._positions.get(tensor.name, -1)

    def sources(self, *tensors: gs.Tensor) -> list[gs.Variable]:
        names = frozenset().union(*(self._sources.get(tensor.name, ()) for tensor in tensors))
        return [tensor for name, tensor in self._inputs.items() if name in names]

    def bypass(self, y: gs.Tensor, x: gs.Tensor) -> None:
        """Notes that y is always x, so that data of any shape passes from one to the other."""
        self.maker[y.name] = Step.of(
            gs.Node("Identity", inputs=[gs.Variable(x.name)], outputs=[gs.Variable(y.name)]), self.graph.opset
        )

    def once(self, key: Hashable, work: Callable[[], Any]) -> Any:
        """Layers repeat one another, so most questions have been asked before."""
        if key not in self._memory:
            budget.check_time()
            self._memory[key] = work()
        return self._memory[key]

    def at(self, batch: int, sequence: int) -> "Sample":
        """The graph at these sizes, as far as its inputs leave them free."""
        kinds: dict[str, Kind | None] = {}
        for tensor in self._inputs.values():
            free = (batch, sequence, sequence)
            declared = tensor.shape if tensor.shape is not None else [None, None]
            shape = [d if isinstance(d, int) and d > 0 else free[min(axis, 2)] for axis, d in enumerate(declared)]
            kinds[tensor.name] = (dtype_of(tensor), tuple(shape))
        return self.once(tuple(kinds.items()), lambda: Sample(self, kinds))

    def with_longest(self, tensor: gs.Tensor, length: int | None = None) -> list["Sample"]:
        """The small samples, and one at the longest length at which the tensor can be computed."""
        length = length or self.once("longest", lambda: longest_sequence(self.graph))
        if length is None:
            length, beyond = 1, _LONGEST_UNBOUNDED + 1
            while beyond - length > 1:
                middle = (length + beyond) // 2 if length > 1 or beyond <= _LONGEST_UNBOUNDED else _LONGEST_UNBOUNDED
                length, beyond = (middle, beyond) if self.at(1, middle).kinds.get(tensor.name) else (length, middle)
        return list(dict.fromkeys([*self.samples, self.at(1, length)]))

    def noise(self, shape: tuple[int, ...]) -> np.ndarray:
        require_modest(shape)
        return self.once(("noise", shape), lambda: kept(np.random.default_rng(0).random(shape, np.float32) * 4 - 2))

    def masks(self, shape: tuple[int, ...], dtype: np.dtype) -> list[np.ndarray]:
        """No padding, right padding, left padding and holes. Every row has a real token."""

        def make() -> list[np.ndarray]:
            require_modest(shape, 64)
            generator, (batch, sequence) = np.random.default_rng(0), shape
            right = np.arange(sequence) < np.maximum(sequence - 2 - 2 * np.arange(batch)[:, None], 1)
            holed = generator.random((2, batch, sequence)) < 0.6
            holed[..., sequence // 2] = True
            return [np.ascontiguousarray(mask, dtype) for mask in (np.ones(shape), right, right[:, ::-1], *holed)]

        return self.once(("masks", shape, dtype), make)[: 4 if shape[1] > 64 else None]

    def run(self, step: Step, values: list[np.ndarray | None]) -> list[np.ndarray]:
        # The inputs are stored too: their ids must not pass to other arrays.
        key = ("run", step.form, *map(_identity, values))
        return self.once(key, lambda: (list(map(kept, step.run(values))), values))[0]


@dataclass(eq=False)
class Sample:
    """Every tensor's shape at one batch size and length."""

    probe: Probe
    kinds: dict[str, Kind | None]

    def __post_init__(self) -> None:
        probe = self.probe
        self.kinds |= {name: (values.dtype, values.shape) for name, values in probe.constants.items()}
        self._small = {name: values for name, values in probe.constants.items() if values.size <= _SMALL}
        for step in probe.steps:
            kinds, values = list(map(self.kinds.get, step.inputs)), list(map(self._small.get, step.inputs))
            if not all(kind or not name for kind, name in zip(kinds, step.inputs, strict=True)):
                continue
            key = (step.form, *kinds, *(value is not None and value.tobytes() for value in values))
            found, small = probe.once(key, lambda: self._advance(step, kinds, values))  # noqa: B023
            self.kinds.update(zip(step.outputs, found, strict=True))
            self._small.update(zip(step.outputs, small, strict=False))
        self.kinds.pop("", None)

    @staticmethod
    def _advance(step: Step, kinds: list[Any], values: list[Any]) -> tuple[list[Kind | None], list[np.ndarray]]:
        found = step.infer(kinds, values)
        if step.op in READS_ONLY_SHAPE:
            return found, [step.measure(kinds[0][1])]
        known = all(value is not None or kind is None for value, kind in zip(values, kinds, strict=True))
        if known and all(kind and math.prod(kind[1]) <= _SMALL for kind in found) and not step.op.startswith(_RANDOM):
            try:
                return found, step.run(values)
            except Declined:
                pass
        return found, []

    def kind(self, tensor: gs.Tensor) -> Kind:
        if isinstance(tensor, gs.Constant):
            return tensor.values.dtype, tensor.values.shape
        if not (kind := self.kinds.get(tensor.name)):
            raise Declined(f"the shape of '{tensor.name}' is unknown")
        return kind

    def shape(self, tensor: gs.Tensor) -> tuple[int, ...]:
        return self.kind(tensor)[1]

    def value(self, tensor: gs.Tensor, given: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        """The tensor's value when the given tensors have these. It must depend on no other input."""
        if isinstance(tensor, gs.Constant):
            return tensor.values
        found = dict(given or {})

        def known(name: str) -> np.ndarray | None:
            return found.get(name, self._small.get(name, self.probe.constants.get(name)))

        def needs(name: str) -> Iterator[str]:
            require(name in self.probe.maker, f"it depends on the values of '{name}'")
            dtype, shape = self.kind(gs.Variable(name))
            require(not dtype.hasobject, "it depends on strings")
            require_modest(shape, dtype.itemsize)
            return (read for read in self.probe.maker[name].inputs if read and known(read) is None)

        waiting = [tensor.name]
        while (result := known(tensor.name)) is None:
            if missing := next(needs(waiting[-1]), None):
                waiting.append(missing)
            else:
                step = self.probe.maker[waiting.pop()]
                values = self.probe.run(step, list(map(known, step.inputs)))
                found.update(zip(filter(None, step.outputs), values, strict=True))
        return result
