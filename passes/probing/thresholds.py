"""Reads from a graph's structure whether a part of it could behave differently at sizes that a probe did not try.

A window of 5,000 tokens, `if batch > 8` and `count.clamp(max=64)` all look like nothing on small inputs. Each needs a
size, a position or a count to meet a threshold, so this follows such numbers through the side inputs. An op that is not
listed here is taken to hide a threshold.
"""

import functools
import math
import operator
from collections.abc import Iterable
from enum import Flag, auto

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import READS_ONLY_SHAPE, longest_sequence
from pipeline.passes.ir.rewrite import Declined, require
from pipeline.passes.probing.nodes import ARITHMETIC, CASTS, CLAMPS, COMPARISONS, COPIES, CURVES, LOGIC, FrozenNode
from pipeline.passes.probing.probe import BATCHES, LENGTHS, Probe, Sample


class Trait(Flag):
    NONE = 0
    # What a tensor's values are worked out from.
    SIZE = auto()  # the batch size, the length, or a row's number
    POSITION = auto()
    COUNT = auto()  # a sum over tokens, or the like
    CONSTANT = auto()  # a number other than -1, 0 and 1, which could make a threshold
    # What happened on the way. These pass to everything downstream.
    SUMMED = auto()  # a token's value depends on other tokens
    BY_POSITION = auto()  # a threshold on positions: a check at the longest length covers the shorter ones
    SWITCHED = auto()  # a threshold on a size or a count: no few checks cover it


_THRESHOLDS = Trait.BY_POSITION | Trait.SWITCHED
_HISTORY = Trait.SUMMED | _THRESHOLDS

_REDUCTIONS = {"ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ArgMax", "ArgMin", "CumSum"}
_ENDLESS = 2**31 - 1  # exporters write this, or more, for "no bound"
_USUAL_LENGTH = 37
_MOST_TABLE_ELEMENTS = 2**23
_MOST_LENGTHS_TRIED = 6

type Pair = tuple[int, int]  # a number in the two samples


def _union(traits: Iterable[Trait]) -> Trait:
    return functools.reduce(operator.or_, traits, Trait.NONE)


def _is_length(pair: Pair) -> bool:
    """Give or take a constant."""
    return pair[1] - pair[0] == LENGTHS[1] - LENGTHS[0]


def _is_plain_size(pair: Pair) -> bool:
    """A positive multiple of the batch size, the length or their product."""
    sizes = (BATCHES, LENGTHS, tuple(map(operator.mul, BATCHES, LENGTHS)))
    return pair[0] >= 1 and any(pair[0] * second == pair[1] * first for first, second in sizes)


def _threshold_on(pair: Pair) -> Trait:
    return Trait.BY_POSITION if _is_length(pair) else Trait.SWITCHED


class _Tracer:
    """Gives every tensor its traits. An activation has only those of the node that wrote it."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._samples = probe, (probe.samples[0], probe.samples[-1])
        self.of_values = {name: self._of_constant(values) for name, values in probe.constants.items()}
        self.of_shapes: dict[str, Trait] = {}
        fixed = {"", *probe.constants}  # and whatever is worked out from constants alone
        for node in probe.nodes:
            is_fixed = fixed.issuperset(node.inputs) and probe.activations.isdisjoint(node.outputs)
            fixed.update(node.outputs if is_fixed else ())
            values, shape = (Trait.CONSTANT, Trait.NONE) if is_fixed else self._trace(node)
            for name in filter(None, node.outputs):
                self.of_values[name], self.of_shapes[name] = self._settled(name, values | shape), shape

    @staticmethod
    def _of_constant(values: np.ndarray) -> Trait:
        is_trivial = values.size <= 16 and all(value in (-1, 0, 1) for value in values.ravel().tolist())
        return Trait.NONE if is_trivial else Trait.CONSTANT

    def _traits(self, names: Iterable[str]) -> Trait:
        return _union(self.of_values.get(name, Trait.NONE) for name in names if name not in self._probe.activations)

    def _pairs(self, name: str) -> list[Pair] | None:
        """Each element in the two samples, if the tensor is small and has one shape, as sizes do."""
        first, second = (sample.small_values.get(name) for sample in self._samples)
        if first is None or second is None or first.shape != second.shape or first.dtype.kind not in "biuf":
            return None
        return list(zip(first.ravel().tolist(), second.ravel().tolist(), strict=True))

    def _axes(self, name: str) -> list[Pair]:
        first, second = (sample.types.get(name) for sample in self._samples)
        return list(zip(first.shape, second.shape, strict=False)) if first and second else []

    def _settled(self, name: str, traits: Trait) -> Trait:
        if (pairs := self._pairs(name)) is not None and all(first == second for first, second in pairs):
            return traits & _HISTORY | self._of_constant(self._samples[0].small_values[name])
        if Trait.POSITION | Trait.CONSTANT in traits:
            traits |= Trait.BY_POSITION
        return traits | Trait.SIZE if Trait.COUNT | Trait.CONSTANT in traits else traits

    def _trace(self, node: FrozenNode) -> tuple[Trait, Trait]:
        """The traits of the values that the node writes, and the thresholds that decide their shape."""
        op, inputs = node.op, [name for name in node.inputs if name]
        if op in READS_ONLY_SHAPE:
            return Trait.SIZE | self.of_shapes.get(inputs[0], Trait.NONE), Trait.NONE
        side_inputs = [name for name in inputs if name not in self._probe.activations]
        shape = _union(self.of_shapes.get(name, Trait.NONE) for name in side_inputs)
        history = self._traits(inputs) & _HISTORY
        if op == "ConstantOfShape":
            value = node.attribute("value")
            traits = Trait.NONE if value is None else self._of_constant(onnx.numpy_helper.to_array(value))
            return traits, history & _THRESHOLDS
        if op == "Range":
            return self._range(node), history & _THRESHOLDS
        if op.startswith("Gather"):
            return self._traits(inputs[:1]) | history | self._lookup(*inputs[:2]), shape
        if op in COPIES:
            shape |= self._traits(inputs[1:]) & _THRESHOLDS | (self._slice(node) if op == "Slice" else Trait.NONE)
            return self._traits(inputs[:1]) | history, shape
        if len(side_inputs) < len(inputs):
            return self._traits(inputs), shape
        return self._computed(node, inputs) | history, shape

    def _range(self, node: FrozenNode) -> Trait:
        size = next(iter(self._axes(node.outputs[0])), (0, 1))
        counts = Trait.POSITION if size[0] == size[1] or _is_length(size) else Trait.SIZE
        return counts | self._traits(node.inputs[::2])

    def _lookup(self, table: str, index: str) -> Trait:
        """A table of constants may hold anything in the rows that a probe does not reach."""
        if self._probe.source_names.get(table) or table in self._probe.activations:
            return Trait.NONE
        return self._tested(self._traits([index]) | Trait.CONSTANT)

    def _slice(self, node: FrozenNode) -> Trait:
        """A bound that does not grow with its axis, or an axis that does not grow with its bound, is a threshold."""
        starts, ends, axes, steps = (self._pairs(name) for name in (*node.inputs[1:], "", "", "", "")[:4])
        sizes = self._axes(node.inputs[0])
        if starts is None or ends is None or not sizes or not self._axes(node.outputs[0]):
            return Trait.SWITCHED
        traits = Trait.NONE
        for index, (axis, _) in enumerate(axes or [(axis, axis) for axis in range(len(starts))]):
            size = sizes[axis]
            for bound in (starts[index], ends[index], *(steps or [])[index : index + 1]):
                if bound[0] != bound[1] and bound != size:
                    traits |= _threshold_on(bound) if _is_plain_size(bound) else Trait.SWITCHED
                elif bound[0] == bound[1] and size[0] != size[1] and 1 < abs(bound[0]) < _ENDLESS:
                    traits |= _threshold_on(size)
        return traits

    @staticmethod
    def _tested(traits: Trait) -> Trait:
        """The threshold that comes of comparing, clamping or rounding numbers with these traits."""
        if Trait.SIZE in traits or Trait.COUNT | Trait.CONSTANT in traits:
            return Trait.SWITCHED
        return Trait.BY_POSITION if Trait.POSITION | Trait.CONSTANT in traits else Trait.NONE

    def _is_slight(self, name: str, may_be_endless: bool) -> bool:
        """A constant that matters only where a count is 0 or 1, as in `clamp(min=1e-9)`, which probes do try."""
        pairs = self._pairs(name)
        return pairs is not None and all(
            a == b and (abs(a) <= 1 or (may_be_endless and abs(a) >= _ENDLESS)) for a, b in pairs
        )

    def _computed(self, node: FrozenNode, inputs: list[str]) -> Trait:
        op = node.op
        if op in CLAMPS or op in ("Add", "Sub"):
            inputs = [name for name in inputs if not self._is_slight(name, op in CLAMPS)]
        elif op in CASTS or op in _REDUCTIONS or (op == "Pow" and self._is_slight(inputs[-1], False)):
            inputs = inputs[:1]
        traits = self._traits(inputs)
        if op in _REDUCTIONS and not (op in ("ReduceProd", "ReduceSum") and self._pairs(inputs[0])):
            scaled = Trait.BY_POSITION if Trait.CONSTANT in traits else Trait.NONE
            return Trait.COUNT | Trait.SUMMED | self._tested(traits) | scaled
        if op in COMPARISONS or op in CLAMPS:
            threshold = self._size_test(node) if Trait.SIZE in traits else self._tested(traits)
            return threshold | (traits if op in CLAMPS else Trait.NONE)
        if op in CURVES or self._rounds(node):
            return traits | self._tested(traits | Trait.CONSTANT)
        if op in CASTS and self._dtype_kind(node.outputs[0]) == "b":
            return self._tested(traits)
        if op in ARITHMETIC or op in CASTS or op in LOGIC or op in _REDUCTIONS or op == "Concat":
            return traits
        if op == "MatMul" and all(first == second for first, second in self._axes(inputs[0])[-1:]):
            return traits  # each sum has a fixed number of terms, as in positions times frequencies
        axes = [pair for name in (*inputs, *node.outputs) for pair in self._axes(name) if pair[0] != pair[1]]
        unknown = _union(map(_threshold_on, axes)) | self._tested(traits | Trait.CONSTANT)
        return unknown | Trait.CONSTANT | (Trait.SUMMED if self._probe.source_names[node.outputs[0]] else Trait.NONE)

    def _dtype_kind(self, name: str) -> str:
        inferred = self._samples[0].types.get(name)
        return inferred.dtype.kind if inferred else "?"

    def _rounds(self, node: FrozenNode) -> bool:
        """Whether it is an integer division with a remainder, or a cast that cuts numbers short."""
        result = self._samples[0].types.get(node.outputs[0])
        if result is None or result.dtype.kind not in "iu":
            return False
        if node.op in CASTS:
            return result.dtype.itemsize < 4 or self._dtype_kind(node.inputs[0]) not in "biu"
        if node.op != "Div":
            return False
        dividends, divisors = map(self._pairs, node.inputs)
        if not dividends or not divisors or len(divisors) > 1:
            return True
        return any(not by or each % by for pair in dividends for each, by in zip(pair, divisors[0], strict=True))

    def _size_test(self, node: FrozenNode) -> Trait:
        """Exporters test sizes in ways whose answer never changes, such as `size == -1` and `max(size, 1)`."""
        operands = [self._pairs(name) or [] for name in node.inputs]
        if len(operands) != 2 or not all(operands):
            return Trait.SWITCHED
        count, traits = max(map(len, operands)), Trait.NONE
        for one, other in zip(*(each * (count // len(each)) for each in operands), strict=False):
            size, bound = (other, one) if one[0] == one[1] else (one, other)
            if size == bound or size[0] == size[1]:
                continue
            if not _is_plain_size(size) or bound[0] != bound[1]:
                return Trait.SWITCHED
            if node.op == "Min" and max(size) <= bound[0] < _ENDLESS:
                traits |= _threshold_on(size)
            elif not (bound[0] <= (node.op == "Max") or bound[0] >= _ENDLESS):
                return Trait.SWITCHED
        return traits


def traits_of(probe: Probe, tensors: Iterable[gs.Tensor]) -> Trait:
    traits = probe.once("traits", lambda: _Tracer(probe).of_values)
    return _union(traits.get(tensor.name, Trait.NONE) for tensor in tensors)


def _runs_at(probe: Probe, length: int, lookups: list[FrozenNode]) -> bool:
    sample = probe.at(1, length)
    try:
        for node in lookups:
            if math.prod(sample.shape(rows := gs.Variable(node.outputs[0]))) <= _MOST_TABLE_ELEMENTS:
                sample.value(rows)
    except Declined:
        return False
    return all(sample.types.get(name) for name, inferred in probe.samples[0].types.items() if inferred)


def _longest_to_check(probe: Probe) -> int | None:
    """The length worth checking or, if the graph reads its positions from a shorter table, that table's."""
    first, second = probe.samples[0].types, probe.samples[-1].types
    lookups = [
        node
        for node in probe.nodes
        if node.op in ("Gather", "Slice")
        and first.get(node.inputs[0])
        and first.get(node.inputs[0]) == second.get(node.inputs[0])
        and first.get(node.outputs[0]) != second.get(node.outputs[0])
        and not probe.source_names[node.outputs[0]]
    ]
    sizes = {size for node in lookups for size in probe.samples[0].shape(gs.Variable(node.inputs[0]))}
    shorter = sorted((size for size in sizes if max(LENGTHS) <= size < probe.worth_checking), reverse=True)
    lengths = [probe.worth_checking, *shorter][:_MOST_LENGTHS_TRIED]
    return next((length for length in lengths if _runs_at(probe, length, lookups)), None)


def _length_limit(probe: Probe, has_table: bool) -> int:
    shapes = [[sample.shape(tensor)[1:] for tensor in probe.graph.inputs] for sample in probe.samples]
    if shapes[0] == shapes[-1]:
        return LENGTHS[0]  # the export fixed the length, so a sample ignores this
    probe.longest = probe.longest or longest_sequence(probe.graph)
    if limit := probe.longest or (has_table and probe.once("longest", lambda: _longest_to_check(probe))):
        return limit
    raise Declined("it depends on the tokens' positions, and the model has no longest length to check that at")


def covering_samples(
    probe: Probe, tensors: Iterable[gs.Tensor], longest: int | None = None, has_table: bool = False
) -> list[Sample]:
    """Samples such that what these tensors do in them, they do at every size that the fused model takes.

    `longest` asks for a sample at that length. Otherwise the last one is long only if positions meet a threshold.
    For `has_table`, see `samples_to_longest`.
    """
    tensors = list(tensors)
    traits = traits_of(probe, tensors)
    require(Trait.SWITCHED not in traits, "it changes with the batch size, the length or the number of real tokens")
    if longest is None and Trait.BY_POSITION in traits:
        return samples_to_longest(probe, has_table)
    last = probe.at(1, longest or _USUAL_LENGTH)
    if longest is None and not all(last.types.get(tensor.name) for tensor in tensors if tensor.inputs):
        last = probe.at(1, LENGTHS[0])  # the model ends sooner
    return list(dict.fromkeys([*probe.samples, last]))


def samples_to_longest(probe: Probe, has_table: bool = False) -> list[Sample]:
    """The last is at the longest length that a session or an engine of the fused model accepts.

    `has_table` promises that the new node gets a table by position for just that length, and so sets the limit itself.
    """
    return list(dict.fromkeys([*probe.samples, probe.at(1, _length_limit(probe, has_table))]))


def has_threshold(probe: Probe, tensors: Iterable[gs.Tensor]) -> bool:
    return bool(traits_of(probe, tensors) & _THRESHOLDS)
