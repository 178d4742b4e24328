"""Patterns over a graph. A pattern yields every way in which it fits a tensor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_graphsurgeon as gs

from pipeline.passes.ir.graph import producer
from pipeline.plugins import ops

Bindings = dict[str, Any]
_COMMUTATIVE = ("Add", "Mul", "Max")


@dataclass(frozen=True)
class Pattern:
    fits: Callable[[gs.Tensor, Bindings], Iterator[Bindings]]
    roots: frozenset[str] = frozenset()  # the op types that it can start at

    def named(self, name: str) -> "Pattern":
        """Also binds the node that made the tensor."""

        def fits(tensor: gs.Tensor, bound: Bindings) -> Iterator[Bindings]:
            return ({**extended, name: producer(tensor)} for extended in self.fits(tensor, bound))

        return Pattern(fits, self.roots)

    def __or__(self, other: "Pattern") -> "Pattern":
        def fits(tensor: gs.Tensor, bound: Bindings) -> Iterator[Bindings]:
            yield from self.fits(tensor, bound)
            yield from other.fits(tensor, bound)

        return Pattern(fits, self.roots | other.roots)

    def __add__(self, other: "Pattern") -> "Pattern":
        return op.Add(self, other)

    def __sub__(self, other: "Pattern") -> "Pattern":
        return op.Sub(self, other)

    def __mul__(self, other: "Pattern") -> "Pattern":
        return op.Mul(self, other)

    def __truediv__(self, other: "Pattern") -> "Pattern":
        return op.Div(self, other)


def var(name: str, test: Callable[[gs.Tensor], bool] = lambda tensor: True) -> Pattern:
    """Any tensor. The same name twice means the same tensor."""

    def fits(tensor: gs.Tensor, bound: Bindings) -> Iterator[Bindings]:
        if bound.get(name, tensor) is tensor and test(tensor):
            yield {**bound, name: tensor}

    return Pattern(fits)


def is_constant(tensor: gs.Tensor) -> bool:
    return isinstance(tensor, gs.Constant)


def is_scalar(tensor: gs.Tensor) -> bool:
    return is_constant(tensor) and tensor.values.size == 1


def const(name: str) -> Pattern:
    return var(name, is_constant)


def scalar(name: str) -> Pattern:
    return var(name, is_scalar)


def number(value: float) -> Pattern:
    return Pattern(lambda tensor, bound: iter([bound] * (is_scalar(tensor) and tensor.values.item() == value)))


def _fit_all(patterns: Sequence[Pattern], tensors: Sequence[gs.Tensor], bound: Bindings) -> Iterator[Bindings]:
    if not patterns:
        yield bound
    elif tensors:
        for extended in patterns[0].fits(tensors[0], bound):
            yield from _fit_all(patterns[1:], tensors[1:], extended)


def any_of(kinds: Sequence[str], *inputs: Pattern) -> Pattern:
    """A node of one of these types whose first inputs fit. Later inputs are the rule's to check."""

    def fits(tensor: gs.Tensor, bound: Bindings) -> Iterator[Bindings]:
        node = producer(tensor)
        if node is None or node.op not in kinds or (node.domain or "") != ops.DOMAIN * (node.op in ops.OPS):
            return
        if node.op == "Max" and inputs and len(node.inputs) != len(inputs):  # it takes any number
            return
        yield from _fit_all(inputs, list(node.inputs), bound)
        if node.op in _COMMUTATIVE and inputs:
            yield from _fit_all(inputs, list(node.inputs)[::-1], bound)

    return Pattern(fits, frozenset(kinds))


class _Ops:
    def __getattr__(self, kind: str) -> Callable[..., Pattern]:
        return lambda *inputs: any_of([kind], *inputs)


op = _Ops()
