"""A launch plan: which kernels a plugin node launches, on what, for each shape."""

import enum
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Code(enum.IntEnum):
    """The binary operations have the values of TensorRT's DimensionOperation."""

    SUM = 0
    PRODUCT = 1
    MAX = 2
    MIN = 3
    SUB = 4
    EQUAL = 5
    LESS = 6
    FLOOR_DIV = 7
    CEIL_DIV = 8
    CONSTANT = 9
    DIMENSION = 10  # of an input: its index, then the axis
    PROCESSORS = 11  # the GPU's multiprocessor count


_BINARY: dict[Code, Callable[[int, int], int]] = {
    Code.SUM: operator.add,
    Code.PRODUCT: operator.mul,
    Code.MAX: max,
    Code.MIN: min,
    Code.SUB: operator.sub,
    Code.EQUAL: operator.eq,
    Code.LESS: operator.lt,
    Code.FLOOR_DIV: operator.floordiv,
    Code.CEIL_DIV: ceil_div,
}


@dataclass(frozen=True)
class Expr:
    """An integer that is known once the input shapes are. Conditions are 0 or 1."""

    code: Code
    operands: tuple[Any, ...] = ()

    @staticmethod
    def of(value: "Size") -> "Expr":
        return value if isinstance(value, Expr) else Expr(Code.CONSTANT, (int(value),))

    def apply(self, code: Code, other: "Size") -> "Expr":
        other = Expr.of(other)
        if self.code == other.code == Code.CONSTANT:
            return Expr.of(_BINARY[code](self.operands[0], other.operands[0]))
        if code == Code.PRODUCT and Expr.of(1) in (self, other):
            return other if self == Expr.of(1) else self
        return Expr(code, (self, other))

    def __add__(self, other: "Size") -> "Expr":
        return self.apply(Code.SUM, other)

    def __mul__(self, other: "Size") -> "Expr":
        return self.apply(Code.PRODUCT, other)

    def __sub__(self, other: "Size") -> "Expr":
        return self.apply(Code.SUB, other)

    def __floordiv__(self, other: "Size") -> "Expr":
        return self.apply(Code.FLOOR_DIV, other)

    def __le__(self, other: "Size") -> "Expr":
        return self.apply(Code.LESS, Expr.of(other) + 1)

    def __gt__(self, other: "Size") -> "Expr":
        return Expr.of(other).apply(Code.LESS, self)

    def __invert__(self) -> "Expr":
        return self.equals(0)

    __and__ = __mul__

    def equals(self, other: "Size") -> "Expr":
        return self.apply(Code.EQUAL, other)

    def ceil_div(self, other: "Size") -> "Expr":
        return self.apply(Code.CEIL_DIV, other)

    def min(self, other: "Size") -> "Expr":
        return self.apply(Code.MIN, other)

    def max(self, other: "Size") -> "Expr":
        return self.apply(Code.MAX, other)

    def evaluate(self, shapes: Sequence[Sequence[int]], processors: int = 0) -> int:
        if self.code == Code.CONSTANT:
            return self.operands[0]
        if self.code == Code.DIMENSION:
            return shapes[self.operands[0]][self.operands[1]]
        if self.code == Code.PROCESSORS:
            return processors
        return int(_BINARY[self.code](*(operand.evaluate(shapes, processors) for operand in self.operands)))


Size = Expr | int
ALWAYS = Expr.of(1)
PROCESSORS = Expr(Code.PROCESSORS)


def product(sizes: Iterable[Size]) -> Expr:
    return functools.reduce(operator.mul, sizes, Expr.of(1))


def next_power_of_two(n: int) -> int:
    return 1 << math.ceil(math.log2(n))


class Place(enum.IntEnum):
    INPUT = 0
    OUTPUT = 1
    WORKSPACE = 2


@dataclass(frozen=True)
class Buffer:
    """A dense tensor on the GPU. As a kernel argument, it is a pointer."""

    place: Place
    index: int
    dtype: np.dtype
    shape: tuple[Size, ...]
    offset: Size = 0  # in bytes

    @property
    def rows(self) -> Expr:
        return product(self.shape[:-1])

    @property
    def width(self) -> int:
        assert isinstance(self.shape[-1], int)
        return self.shape[-1]

    @property
    def end(self) -> Expr:
        return product(self.shape) * self.dtype.itemsize + self.offset


def scratch(dtype: np.dtype, *shape: Size, after: Buffer | None = None) -> Buffer:
    return Buffer(Place.WORKSPACE, 0, dtype, shape, after.end.ceil_div(256) * 256 if after else 0)


@dataclass(frozen=True)
class Tiles:
    """A TMA descriptor, through which a kernel moves blocks of a buffer."""

    buffer: Buffer
    shape: tuple[Size, ...]
    strides: tuple[int, ...]  # in elements
    block: tuple[int, ...]

    @staticmethod
    def of_rows(buffer: Buffer, *block: int) -> "Tiles":
        return Tiles(buffer, (buffer.rows, buffer.width), (buffer.width, 1), block)


@dataclass(frozen=True)
class PtxName:
    """Compiled in as the name that one of the kernel's arguments has in PTX, so that inline PTX can read it."""

    argument: str


@dataclass(frozen=True)
class Launch:
    kernel: str  # folder.module.function, under kernels/
    grid: Expr
    # Buffers, tiles and expressions are passed at run time. Anything else is compiled in: see kernels/configs.py.
    arguments: Mapping[str, Any]
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # the most for a thread, where blocks must share a multiprocessor
    when: Expr = ALWAYS
    warpgroups: int = 1  # that each run the kernel as if alone: see codegen/warpgroups.py
    cluster: int = 1  # of so many blocks
    tail: int = 0  # bytes of shared memory that the kernel lays out itself, past the compiler's
    head: int | None = None  # the bytes that the compiler must lay out, where the kernel counts on their addresses


@dataclass(frozen=True)
class Plan:
    inputs: Sequence[Buffer]  # a shape here is what the plugin demands of that input
    output: Buffer
    launches: Sequence[Launch]

    @property
    def workspace(self) -> Expr:
        """Bytes needed. It never shrinks as inputs grow, so its value at the largest shape covers all."""
        values = (value for launch in self.launches for value in launch.arguments.values())
        buffers = (value.buffer if isinstance(value, Tiles) else value for value in values)
        ends = dict.fromkeys(b.end for b in buffers if isinstance(b, Buffer) and b.place == Place.WORKSPACE)
        return functools.reduce(Expr.max, ends, Expr.of(0))
