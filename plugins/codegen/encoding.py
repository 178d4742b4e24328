"""Turns a plan and its binaries into the two plugin fields that native/csrc/plan.cpp reads.

`kernels` is bytes: each kernel's entry name and cubin. `plan` is int32 words, where a list is a count and
its items, and an expression is in prefix order:

    checksum of the rest and of `kernels`
    list of inputs, then the output:  type, list of dimension expressions
    workspace expression
    list of launches:  condition, grid, name offset, cubin offset, cubin size, threads, shared bytes,
                       dependent launch, list of arguments
"""

import enum
import zlib
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from pipeline.plugins.architecture import Architecture
from pipeline.plugins.codegen.compiler import Binary, job_of
from pipeline.plugins.codegen.parameters import require_of_triton
from pipeline.plugins.codegen.warpgroups import aligned
from pipeline.plugins.dtypes import SPELLINGS
from pipeline.plugins.errors import BertfuseError
from pipeline.plugins.plan import Buffer, Code, Expr, Launch, Plan, Size, Tiles

FIELDS = ("plan", "kernels")


class _Argument(enum.IntEnum):
    INTEGER = 0  # expression
    POINTER = 1  # place, index, offset expression
    TENSOR_MAP = 2  # a pointer, element type, swizzle, list of (size expression, stride in bytes, box)


def _expression(size: Size) -> list[int]:
    expr = Expr.of(size)
    if expr.code >= Code.CONSTANT:
        return [expr.code, *expr.operands]
    return [expr.code, *_expression(expr.operands[0]), *_expression(expr.operands[1])]


def _listed(items: Iterable[list[int]]) -> list[int]:
    items = list(items)
    return [len(items), *(word for item in items for word in item)]


def _tensor(buffer: Buffer) -> list[int]:
    return [SPELLINGS[buffer.dtype].tensorrt, *_listed(map(_expression, buffer.shape))]


def _address(buffer: Buffer) -> list[int]:
    return [buffer.place, buffer.index, *_expression(buffer.offset)]


def _arguments(launch: Launch, binary: Binary) -> Iterator[list[int]]:
    descriptors = iter(binary.descriptors)
    for value in (launch.arguments[name] for name in binary.parameters):
        if isinstance(value, Buffer):
            yield [_Argument.POINTER, *_address(value)]
        elif isinstance(value, Tiles):
            descriptor, dtype = next(descriptors), value.buffer.dtype
            box = map(min, descriptor["box"], value.block)  # Triton knows only powers of two
            axes = list(zip(value.shape, value.strides, box, strict=True))
            described = _listed([*_expression(size), stride * dtype.itemsize, box] for size, stride, box in axes[::-1])
            kind = [SPELLINGS[dtype].tensor_map, descriptor["swizzle"]]
            yield [_Argument.TENSOR_MAP, *_address(value.buffer), *kind, *described]
            yield from ([_Argument.INTEGER, *_expression(size)] for size in (*value.shape, *value.strides))
        else:
            yield [_Argument.INTEGER, *_expression(value)]


def encode(plan: Plan, binaries: Mapping[str, Binary], target: Architecture) -> dict[str, np.ndarray]:
    kernels = bytearray()
    places: dict[str, list[int]] = {}
    launches = []
    for launch in plan.launches:
        job = job_of(launch, target)
        binary = binaries[job]
        require_of_triton(launch.head in (None, binary.shared_bytes), "lay out shared memory as expected")
        shared_bytes = binary.shared_bytes + aligned(launch.tail)
        if shared_bytes > target.shared_bytes:
            raise BertfuseError(
                f"{launch.kernel} needs {shared_bytes} bytes of shared memory: too many for {target.name}"
            )
        if job not in places:
            name = binary.entry.encode() + b"\0"
            places[job] = [len(kernels), len(kernels) + len(name), len(binary.cubin)]
            kernels += name + binary.cubin
        arguments = list(_arguments(launch, binary))
        arguments += [[_Argument.INTEGER, *_expression(0)]] * (binary.parameter_count - len(arguments))
        sizes = [binary.threads, shared_bytes, int(target.has_dependent_launch)]
        launches.append(
            [*_expression(launch.when), *_expression(launch.grid), *places[job], *sizes, *_listed(arguments)]
        )
    tensors = [*_listed(map(_tensor, plan.inputs)), *_tensor(plan.output)]
    words = np.array([0, *tensors, *_expression(plan.workspace), *_listed(launches)], np.int32)
    words.view(np.uint32)[0] = zlib.adler32(kernels, zlib.adler32(words[1:].tobytes()))
    return dict(zip(FIELDS, (words, np.frombuffer(kernels, np.int8)), strict=True))
