"""Pads GPU tensors and cuts them back, several to a launch. The driver's copies take a call for each tensor.

An engine folder holds the compiled kernel, so its parameters are part of the folder's format.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from pipeline.plugins.architecture import Architecture
from pipeline.plugins.codegen.compiler import compile_all, job_of
from pipeline.plugins.plan import Buffer, Expr, Launch, Place
from pipeline.runtime.cuda import Device, checked

# The target's address and the source's, the bytes in a row of each, and the number of rows.
Copy = tuple[int, int, int, int, int]

_ENTRY, _AT_ONCE, _BLOCK, _WARPS = "copy_rows", 3, 2048, 4
_SHARED_BYTES = 2048
_MOST_PARAMETERS = 32  # Triton appends pointers to scratch memory, which stay null


def compiled(target: Architecture) -> bytes:
    address, size = Buffer(Place.INPUT, 0, np.dtype(np.int8), ()), Expr.of(0)
    kinds = {"target": address, "source": address, "target_width": size, "source_width": size, "rows": size}
    arguments = {f"{name}_{index}": kind for index in range(_AT_ONCE) for name, kind in kinds.items()}
    job = job_of(Launch(f"common.copying.{_ENTRY}", size, {**arguments, "BLOCK": _BLOCK}, _WARPS), target)
    binary = compile_all([job])[job]
    assert binary.parameter_count <= _MOST_PARAMETERS and binary.shared_bytes <= _SHARED_BYTES
    return binary.cubin


class Copier:
    """One caller at a time, with the device's context current."""

    def __init__(self, device: Device, cubin: bytes) -> None:
        module = device.own(self, driver.cuModuleUnload, checked(driver.cuModuleLoadData(cubin)))
        self._kernel = checked(driver.cuModuleGetFunction(module, _ENTRY.encode()))
        # The driver reads as many bytes of each value as the kernel declares, from the little end.
        self._values = (ctypes.c_uint64 * _MOST_PARAMETERS)()
        first = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_uint64 * _MOST_PARAMETERS)(*range(first, first + ctypes.sizeof(self._values), 8))
        self._parameters = ctypes.addressof(self._pointers)

    def enqueue(self, copies: Sequence[Copy], stream: int) -> None:
        """Addresses are aligned."""
        for first in range(0, len(copies), _AT_ONCE):
            some = copies[first : first + _AT_ONCE]
            values: list[Any] = [value for copy in some for value in copy]
            self._values[: len(values)] = values
            grid = -(-max(values[2::5]) // _BLOCK), max(values[4::5]), len(some)
            block = 32 * _WARPS, 1, 1, _SHARED_BYTES
            checked(driver.cuLaunchKernel(self._kernel, *grid, *block, stream, self._parameters, 0))
