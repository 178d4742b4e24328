"""Calls the plugin library as TensorRT does: through the tables of virtual functions in csrc/tensorrt_abi.h."""

import ctypes
import hashlib
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, byref, c_bool, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.plugins.errors import BertfuseError
from pipeline.plugins.plan import Code, Expr

MAX_RANK = 8
BUILD_PHASE, RUNTIME_PHASE = 0, 1
_CORE, _BUILD, _RUNTIME = 0, 1, 2  # capabilities
_DELETE = 3  # every interface has its API language, its info and two destructors, then its own functions from 4 on
_FIELD_TYPES: dict[np.dtype, int] = {np.dtype(np.float32): 1, np.dtype(np.int8): 3, np.dtype(np.int32): 5}
_CLOSE_ON_EXEC = 1
_GARBAGE = 0xA5  # for memory that TensorRT would have freed, or not yet filled

DIMS = np.dtype([("rank", "i4"), ("sizes", "i8", MAX_RANK)], align=True)
TENSOR = np.dtype([("dims", DIMS), ("type", "i4"), ("format", "i4"), ("scale", "f4")], align=True)
DYNAMIC_TENSOR = np.dtype([("tensor", TENSOR), ("min", DIMS), ("max", DIMS), ("opt", DIMS)], align=True)
# csrc/sequence.cpp
STEP = np.dtype(
    [
        ("plugin", "u8"),
        ("tensors", "u8"),
        ("addresses", "u8"),
        ("workspace", "u8"),
        ("inputs", "i4"),
        ("shape_changed", "i4"),
    ]
)


class _Field(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("type", c_int32), ("length", c_int32))


class _Fields(ctypes.Structure):
    _fields_ = (("count", c_int32), ("items", POINTER(_Field)))


def _virtual(this: int, slot: int, result: Any, *arguments: Any) -> Any:
    """Arguments are ctypes values, or None for a null pointer."""
    table = ctypes.cast(this, POINTER(POINTER(c_void_p))).contents
    return CFUNCTYPE(result)(table[slot])(c_void_p(this), *arguments)


def _at(array: np.ndarray) -> c_void_p:
    return c_void_p(array.ctypes.data)


def _items(fields: int) -> list[_Field]:
    collection = _Fields.from_address(fields)
    return collection.items[: collection.count]


def _spoil(array: np.ndarray) -> None:
    array.view(np.uint8).fill(_GARBAGE)


class Library:
    def __init__(self, path: Path) -> None:
        try:
            self._file = _open(path)
        except OSError as error:
            raise BertfuseError(f"the plugin library cannot be loaded: {error}. Build the engine again here") from error
        self._file.bertfuseCreators.restype = POINTER(c_void_p)
        self._file.bertfuseLastError.restype = c_char_p
        self._enqueue = self._file.bertfuseEnqueue
        self._enqueue.argtypes = (c_void_p, c_int32, c_void_p)
        self.builds_graphs = hasattr(self._file, "bertfuseLaunchInto")  # the library of a 0.4.0 engine does not
        count = c_int32()
        creators = self._file.bertfuseCreators(byref(count))[: count.value]
        self._creators = {_virtual(creator, 6, c_char_p).decode(): creator for creator in creators}

    def check(self, succeeded: object) -> None:
        if not succeeded:
            raise BertfuseError(self._file.bertfuseLastError().decode(errors="replace"))

    def create(self, op: str, fields: Mapping[str, np.ndarray]) -> "Plugin":
        """As the ONNX parser does: with only the fields that the creator names."""
        named = [field.name.decode() for field in _items(_virtual(self._creators[op], 5, c_void_p))]
        return self._create(op, {name: fields[name] for name in named if name in fields}, BUILD_PHASE)

    def _create(self, op: str, fields: Mapping[str, np.ndarray], phase: int) -> "Plugin":
        """The fields last no longer than the call."""
        lent = {name.encode(): values.flatten() for name, values in fields.items()}
        items = [_Field(name, v.ctypes.data, _FIELD_TYPES[v.dtype], v.size) for name, v in lent.items()]
        collection = _Fields(len(items), (_Field * len(items))(*items))
        pointer = _virtual(self._creators[op], 4, c_void_p, c_char_p(op.encode()), byref(collection), c_int32(phase))
        for values in lent.values():
            _spoil(values)
        return Plugin(self, op, pointer)

    def enqueue(self, steps: int, count: int, stream: int) -> None:
        """For each STEP at that address: onShapeChange if it is due, then enqueue."""
        if self._enqueue(steps, count, stream):
            self.check(False)

    @contextmanager
    def launching_into(self, graph: int) -> Iterator[None]:
        """Meanwhile, what this thread enqueues does not run: each kernel becomes a node of the CUDA graph."""
        self._file.bertfuseLaunchInto(c_void_p(graph))
        try:
            yield
        finally:
            self._file.bertfuseLaunchInto(None)


_opened: dict[str, ctypes.CDLL] = {}


def _open(path: Path) -> ctypes.CDLL:
    """The loader knows a library by its path, and a rebuilt engine has a new library at the old one."""
    content = path.read_bytes()
    if (digest := hashlib.sha256(content).hexdigest()) not in _opened:
        # Not os.memfd_create, which a Python built against an old C library lacks.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"libbertfuse", _CLOSE_ON_EXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        os.write(descriptor, content)  # it stays open, so that its number names no other library
        _opened[digest] = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    return _opened[digest]


class _Symbols:
    """An IExprBuilder whose symbols are indices into a list of expressions. Index 0 is the null pointer."""

    def __init__(self) -> None:
        self.expressions: list[Expr] = [Expr.of(0)]
        self._callbacks = (
            CFUNCTYPE(c_size_t, c_void_p, c_int64)(lambda _, value: self.add(Expr.of(value))),
            CFUNCTYPE(c_size_t, c_void_p, c_int32, c_size_t, c_size_t)(self._operation),
        )
        self._table = (c_void_p * 4)(None, None, *(ctypes.cast(each, c_void_p) for each in self._callbacks))
        self._factory = c_void_p(ctypes.addressof(self._table))
        self.builder = (c_void_p * 2)(None, ctypes.addressof(self._factory))

    def add(self, expression: Expr) -> int:
        self.expressions.append(expression)
        return len(self.expressions) - 1

    def _operation(self, _: int, code: int, left: int, right: int) -> int:
        try:
            return self.add(self.expressions[left].apply(Code(code), self.expressions[right]))
        except ZeroDivisionError:  # no exception can pass through the library
            return 0


class Plugin:
    """Owns one IPluginV3."""

    def __init__(self, library: Library, op: str, pointer: int | None) -> None:
        library.check(pointer)
        assert pointer
        self._library, self._op, self._pointer = library, op, pointer
        self._build = _virtual(pointer, 4, c_void_p, c_int32(_BUILD))
        self.runtime: int = _virtual(pointer, 4, c_void_p, c_int32(_RUNTIME))
        weakref.finalize(self, _virtual, pointer, _DELETE, None).atexit = False  # a daemon thread may still run it

    def clone(self) -> "Plugin":
        return Plugin(self._library, self._op, _virtual(self._pointer, 5, c_void_p))

    def output_type(self, inputs: Sequence[int]) -> int:
        given, found, outputs = np.array(inputs, np.int32), c_int32(), c_int32(_virtual(self._build, 8, c_int32))
        status = _virtual(self._build, 5, c_int32, byref(found), outputs, _at(given), c_int32(len(inputs)))
        self._library.check(status == 0)
        return found.value

    def output_shape(self, inputs: Sequence[Sequence[Expr]]) -> tuple[Expr, ...]:
        symbols, dims = _Symbols(), np.zeros(len(inputs) + 1, DIMS)
        for entry, shape in zip(dims, inputs, strict=False):
            entry["rank"], entry["sizes"][: len(shape)] = len(shape), list(map(symbols.add, shape))
        counts = c_int32(len(inputs)), None, c_int32(0)
        status = _virtual(self._build, 6, c_int32, _at(dims), *counts, _at(dims[-1:]), c_int32(1), symbols.builder)
        self._library.check(status == 0)
        return tuple(symbols.expressions[index] for index in dims[-1]["sizes"][: dims[-1]["rank"]])

    def configure(self, tensors: np.ndarray) -> int:
        """Agrees on the formats of these DYNAMIC_TENSORs, the output last. Returns the workspace's size."""
        inputs, one = c_int32(len(tensors) - 1), c_int32(1)
        _spoil(agreed := np.empty_like(tensors))
        for position in range(len(tensors)):
            agreed[position] = tensors[position]
            if not _virtual(self._build, 7, c_bool, c_int32(position), _at(agreed), inputs, one):
                raise BertfuseError(f"{self._op} does not take the element type of its tensor {position}")
        both = _at(tensors), inputs, _at(tensors[-1:]), one
        self._library.check(_virtual(self._build, 4, c_int32, *both) == 0)
        return _virtual(self._build, 9, c_size_t, *both)

    def reloaded(self) -> "Plugin":
        """What a runtime makes of this plugin's saved name and fields."""
        op = _virtual(_virtual(self._pointer, 4, c_void_p, c_int32(_CORE)), 4, c_char_p).decode()
        saved = {}
        for field in _items(_virtual(self.runtime, 8, c_void_p)):
            dtype = next(dtype for dtype, code in _FIELD_TYPES.items() if code == field.type)
            content = (ctypes.c_byte * (field.length * dtype.itemsize)).from_address(field.data)
            saved[field.name.decode()] = np.frombuffer(content, dtype)
        return self._library._create(op, saved, RUNTIME_PHASE)

    def attached(self) -> "Plugin":
        """The copy that one execution context runs."""
        attached = Plugin(self._library, self._op, _virtual(self.runtime, 7, c_void_p, None))
        self._library.check(_virtual(attached.runtime, 4, c_int32, c_int32(0)) == 0)
        return attached
