"""Evaluates a tensor with a value for each query and key at a few queries only, in memory proportional to the length.

It also follows each tensor's *drift*: how its values change when the query and the key both move on by one. With a
drift of zero they depend on the distance alone, so the first and the last query show all that there is.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.passes.ir.rewrite import require
from pipeline.passes.probing.nodes import COMPARISONS, ELEMENTWISE, RESHAPES, FrozenNode
from pipeline.passes.probing.probe import Overrides, Sample, kept, require_modest

SHORT = 64  # up to this length, every query is evaluated
_SAMPLED_QUERIES = 8
_LONGEST_IN_FULL = 2048
_MAX_DEPTH = 100
_EXACT_INTEGERS = 2**20  # FP32 adds these without rounding

type Axes = tuple[int | None, int | None]  # of the queries and of the keys, from the end


class _Part(NamedTuple):
    values: np.ndarray  # an axis along which nothing changes may have size 1
    drift: int | None


@dataclass(frozen=True)
class Rows:
    queries: np.ndarray  # their positions, from the first to the last
    values: np.ndarray  # broadcasts to [..., queries, keys]


def _drift_of(values: np.ndarray, axes: Axes) -> int | None:
    moving = [axis % values.ndim for axis in axes if axis is not None and values.shape[axis] > 1]
    before, after = (
        values[tuple(part if axis in moving else slice(None) for axis in range(values.ndim))]
        for part in (slice(-1), slice(1, None))
    )
    if np.array_equal(before, after):
        return 0
    if values.dtype.kind not in "if" or not (abs(values) < _EXACT_INTEGERS).all() or (values % 1).any():
        return None
    steps = after - before
    return int(steps.flat[0]) if (steps == steps.flat[0]).all() else None


def _drift_after(node: FrozenNode, drifts: list[int | None], dtype: np.dtype) -> int | None:
    known = [drift for drift in drifts if drift is not None]
    if len(known) < len(drifts):
        return None
    if not any(known) or (node.op in COMPARISONS and known[0] == known[1]):
        return 0
    signs = {"Add": (1, 1), "Sub": (1, -1), "Neg": (-1,), "Cast": (1,)}.get(node.op)
    is_exact = dtype.kind in "if" and dtype.itemsize >= 4
    return sum(sign * drift for sign, drift in zip(signs, known, strict=True)) if signs and is_exact else None


def _same_axis(axis: int, after: tuple[int, ...], before: tuple[int, ...]) -> int | None:
    """Where an axis was before a reshape, if that left it whole."""
    same = (a for a in range(-len(before), 0) if before[a] == after[axis])
    return next((a for a in same if math.prod(before[:a]) == math.prod(after[:axis])), None)


@dataclass
class _Evaluation:
    sample: Sample
    overrides: Overrides
    queries: np.ndarray
    parts: dict[tuple[str, Axes], _Part] = field(default_factory=dict)

    def _shape(self, name: str) -> tuple[int, ...]:
        return self.sample.shape(gs.Variable(name))

    def _value(self, name: str) -> np.ndarray:
        return self.sample.value(gs.Variable(name), self.overrides)

    def _once[T](self, values: np.ndarray, key: tuple, work: Callable[[], T]) -> T:
        return self.sample.probe.once(("rows", id(values), len(self.queries), *key), lambda: (work(), values))[0]

    def _whole(self, name: str, axes: Axes) -> _Part:
        whole = self._value(name)

        def pick() -> _Part:
            values = np.asarray(whole[tuple(slice(None if stride else 1) for stride in whole.strides)])
            has_queries = axes[0] is not None and values.shape[axes[0]] > 1
            return _Part(kept(values.take(self.queries, axes[0])) if has_queries else values, _drift_of(values, axes))

        return self._once(whole, axes, pick)

    def _reshaped(self, part: _Part, before: tuple[int, ...], after: tuple[int, ...]) -> _Part:
        def reshape() -> np.ndarray:
            if part.values.size == 1:
                return part.values.reshape((1,) * len(after))
            if [size for size in before if size > 1] == [size for size in after if size > 1]:
                sizes = (1,) * (len(before) - part.values.ndim) + part.values.shape
                stored = iter(size for size, full in zip(sizes, before, strict=True) if full > 1)
                return part.values.reshape([next(stored) if size > 1 else 1 for size in after])
            require_modest(after)
            return kept(np.broadcast_to(part.values, before).reshape(after))

        return _Part(self._once(part.values, (before, after), reshape), part.drift)

    def _sampled_shape(self, name: str, axis: int) -> tuple[int, ...]:
        shape = list(self._shape(name))
        shape[axis] = len(self.queries)
        return tuple(shape)

    def _through(self, node: FrozenNode, query: int, key: int, depth: int) -> _Part | None:
        """None if the node may mix queries."""
        probe, x, y = self.sample.probe, node.inputs[0], node.outputs[0]
        before, after = self._shape(x), self._shape(y)

        def broadcast(name: str) -> _Part:
            shape = self._shape(name)
            first, second = (axis if -axis <= len(shape) and shape[axis] > 1 else None for axis in (query, key))
            return self.part(name, (first, second), depth)

        if node.op in ELEMENTWISE:
            parts = {name: broadcast(name) for name in node.inputs if name}
            (values,) = probe.run(node, [parts[name].values if name else None for name in node.inputs])
            return _Part(values, _drift_after(node, [parts[name].drift for name in node.inputs if name], values.dtype))
        if node.op == "Expand" or (node.op == "Tile" and all(b in (1, a) for b, a in zip(before, after, strict=True))):
            return broadcast(x)
        if node.op == "Slice" and before == after and all((self._value(n) == 1).all() for n in node.inputs[4:] if n):
            return broadcast(x)
        if node.op == "ConstantOfShape":
            return _Part(probe.run(node, [np.ones(1, np.int64)])[0], 0)
        if node.op == "Trilu" and (query, key) == (-2, -1):
            part, diagonal = broadcast(x), sum(self._value(name).item() for name in node.inputs[1:] if name)
            distances = np.arange(after[-1]) - self.queries[:, None]
            stays = distances >= diagonal if node.attribute("upper", 1) else distances <= diagonal
            values = self._once(
                part.values,
                (node.serialised, diagonal, after),
                lambda: kept(np.where(stays, part.values, np.zeros((), part.values.dtype))),
            )
            return _Part(values, 0 if part.drift == 0 else None)
        if node.op == "Transpose":
            order = node.attribute("perm") or range(len(after))[::-1]
            part = self.part(x, (order[query] - len(after), order[key] - len(after)), depth)
            return _Part(probe.run(node, [part.values])[0], part.drift)
        if node.op in RESHAPES or node.op == "Identity":
            first, second = _same_axis(query, after, before), _same_axis(key, after, before)
            if first is not None and second is not None:
                part = self.part(x, (first, second), depth)
                return self._reshaped(part, self._sampled_shape(x, first), self._sampled_shape(y, query))
        if node.op == "Gather" and not node.attribute("axis") and max(query, key) <= -len(before):
            index = self.part(node.inputs[1], (query + len(before) - 1, key + len(before) - 1), depth)
            require_modest((index.values.size, *before[1:]))
            return _Part(probe.run(node, [self._value(x), index.values])[0], 0 if index.drift == 0 else None)
        return None

    def part(self, name: str, axes: Axes, depth: int = 0) -> _Part:
        if (name, axes) not in self.parts:
            node, (query, key), part = self.sample.probe.producers.get(name), axes, None
            if node and query and key and name not in self.overrides and depth < _MAX_DEPTH:
                part = self._through(node, query, key, depth + 1)
            values, drift = part or self._whole(name, axes)
            shape = (1,) * (len(self._shape(name)) - values.ndim) + values.shape
            padded = values if shape == values.shape else self._once(values, (shape,), lambda: values.reshape(shape))
            self.parts[name, axes] = _Part(padded, drift)
        return self.parts[name, axes]


def rows_of(sample: Sample, tensor: gs.Tensor, length: int, overrides: Overrides, covering: bool = False) -> Rows:
    """Some rows of a tensor that broadcasts to [..., queries, keys].

    If `covering`, every row that is left out is known to hold the same values by distance as those that are given.
    """
    everyone = np.arange(length)
    if length <= SHORT or tensor.name not in sample.probe.producers:
        return Rows(everyone, sample.value(tensor, overrides))
    shape = sample.shape(tensor)
    query, key = (axis if -axis <= len(shape) and shape[axis] > 1 else None for axis in (-2, -1))
    queries = np.linspace(0, length - 1, _SAMPLED_QUERIES).astype(int)
    values, drift = _Evaluation(sample, overrides, queries).part(tensor.name, (query, key))
    if drift == 0 or query is None or not covering:
        return Rows(queries, values)
    require(length <= _LONGEST_IN_FULL, "it depends on the tokens' positions, and not just on their distance")
    return Rows(everyone, _Evaluation(sample, overrides, everyone).part(tensor.name, (query, key)).values)


def by_distance(rows: Rows) -> np.ndarray:
    """[..., 2 * length - 1] by the key's position minus the query's, as the first and the last query have it."""
    values = np.broadcast_to(rows.values, (*rows.values.shape[:-2], len(rows.queries), rows.queries[-1] + 1))
    return np.concatenate([values[..., -1, :-1], values[..., 0, :]], -1)


def distances_in(rows: Rows) -> np.ndarray:
    """[queries, keys]"""
    return np.arange(rows.queries[-1] + 1) - rows.queries[:, None]
