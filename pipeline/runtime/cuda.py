"""The CUDA driver: devices, memory, streams and events, each freed with its Python object."""

import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver

from pipeline.plugins.errors import BertfuseError

ALIGNMENT = 256
OLDEST_DRIVER = (12, 8)  # in CUDA's versions. cuda-bindings times events through a function of 12.8.
_Attribute = driver.CUdevice_attribute


def checked(returned: tuple) -> Any:
    """The value that a driver call gave after its status."""
    if returned[0]:
        reason = driver.cuGetErrorString(returned[0])[1] or b"unknown error"
        raise BertfuseError(f"CUDA failed with {returned[0].name}: {reason.decode()}")
    return returned[1] if len(returned) > 1 else None


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@functools.cache
def why_no_gpu() -> str | None:
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        return "no NVIDIA driver is installed"
    if status:
        return f"the NVIDIA driver finds no usable GPU ({status.name})"
    if (version := _driver_version()) < OLDEST_DRIVER:
        found, needed = (".".join(map(str, each)) for each in (version, OLDEST_DRIVER))
        return f"the NVIDIA driver supports only CUDA {found}, and {needed} (driver 570) is needed"
    return None


def _driver_version() -> tuple[int, int]:
    version = checked(driver.cuDriverGetVersion())
    return version // 1000, version % 1000 // 10


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports."""
    return None if why_no_gpu() else _driver_version()


class Device:
    """A GPU's primary context, which other CUDA libraries share. `with device:` makes it current."""

    def __init__(self, index: int) -> None:
        if reason := why_no_gpu():
            raise BertfuseError(f"an engine needs a GPU to run, and {reason}. Session also takes an ONNX file")
        if not 0 <= index < (count := checked(driver.cuDeviceGetCount())):
            raise BertfuseError(f"there is no GPU {index}: this machine has {count}")
        self.process = os.getpid()
        self.index, self._handle = index, checked(driver.cuDeviceGet(index))
        major = checked(driver.cuDeviceGetAttribute(_Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, index))
        minor = checked(driver.cuDeviceGetAttribute(_Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, index))
        processors = _Attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        self.processors = checked(driver.cuDeviceGetAttribute(processors, index))
        self.arch = f"sm_{major}{minor}"
        self.name = checked(driver.cuDeviceGetName(256, index)).split(b"\0")[0].decode()

    @functools.cached_property
    def _context(self) -> Any:
        return checked(driver.cuDevicePrimaryCtxRetain(self._handle))

    def __enter__(self) -> None:
        checked(driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def own(self, owner: object, release: Callable[[Any], object], handle: Any) -> Any:
        """Releases the handle when its owner goes, on whichever thread that happens."""

        def finish() -> None:
            if os.getpid() == self.process:  # a forked child cannot use CUDA, and the handle is still its parent's
                with self:
                    release(handle)

        weakref.finalize(owner, finish).atexit = False
        return handle


_devices = functools.cache(Device)


def device_at(index: int) -> Device:
    if (device := _devices(index)).process != os.getpid():
        raise BertfuseError(
            "this process was forked from one that had used the GPU, and CUDA does not survive a fork: "
            'start workers with the "spawn" method, or open the first session after the fork'
        )
    return device


class Memory:
    def __init__(self, device: Device, size: int) -> None:
        self.size = size
        self.address = int(device.own(self, driver.cuMemFree, checked(driver.cuMemAlloc(max(size, 1)))))

    def upload(self, offset: int, values: np.ndarray) -> None:
        dense = np.ascontiguousarray(values)
        checked(driver.cuMemcpyHtoD(self.address + offset, dense.ctypes.data, dense.nbytes))


class PinnedMemory:
    def __init__(self, device: Device, size: int) -> None:
        self.size = size
        self.address = int(device.own(self, driver.cuMemFreeHost, checked(driver.cuMemAllocHost(max(size, 1)))))
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))


class RegisteredMemory:
    """Ordinary memory that the GPU can write directly. Unlike PinnedMemory, a forked child gets its own copy."""

    def __init__(self, device: Device, size: int) -> None:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        self.size, self.address = size, np.frombuffer(pages, np.uint8).ctypes.data
        checked(driver.cuMemHostRegister(self.address, size, 0))
        self._pages = pages  # the release holds them too, so they are mapped until it has run
        device.own(self, lambda held: driver.cuMemHostUnregister(held[0]), (self.address, pages))


class Stream:
    def __init__(self, device: Device) -> None:
        created = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.handle = int(device.own(self, driver.cuStreamDestroy, created))


class Event:
    def __init__(self, device: Device, timed: bool = False) -> None:
        flags = 0 if timed else driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self.handle = device.own(self, driver.cuEventDestroy, checked(driver.cuEventCreate(flags)))

    def record(self, stream: int, captured: bool = False) -> None:
        """`captured` is for a stream that is being captured: then each replay of its graph does this."""
        checked(driver.cuEventRecordWithFlags(self.handle, stream, int(captured)))

    def hold(self, stream: int, captured: bool = False) -> None:
        """Makes the stream's later work wait for what was last recorded."""
        checked(driver.cuStreamWaitEvent(stream, self.handle, int(captured)))


def seconds(device: Device, enqueue: Callable[[], object], stream: int) -> float:
    """The time that the GPU takes over what `enqueue` puts on the stream."""
    start, end = Event(device, timed=True), Event(device, timed=True)
    start.record(stream)
    enqueue()
    end.record(stream)
    synchronize(stream)
    return checked(driver.cuEventElapsedTime(start.handle, end.handle)) / 1000


def used_memory() -> int:
    free, total = driver.cuMemGetInfo()[1:]
    return total - free


def is_capturing(stream: int) -> bool:
    return bool(checked(driver.cuStreamIsCapturing(stream)))


def synchronize(stream: int) -> None:
    checked(driver.cuStreamSynchronize(stream))


def copy(to: int, source: int, size: int, stream: int) -> None:
    checked(driver.cuMemcpyAsync(to, source, size, stream))


def copy_rows_to_host(to: int, source: int, source_stride: int, row_bytes: int, rows: int, stream: int) -> None:
    """The start of each row, to dense rows."""
    if row_bytes == source_stride or rows == 1:
        return copy(to, source, rows * row_bytes, stream)
    plan = driver.CUDA_MEMCPY2D()
    plan.srcMemoryType, plan.srcDevice, plan.srcPitch = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE, source, source_stride
    plan.dstMemoryType, plan.dstHost, plan.dstPitch = driver.CUmemorytype.CU_MEMORYTYPE_HOST, to, row_bytes
    plan.WidthInBytes, plan.Height = row_bytes, rows
    return checked(driver.cuMemcpy2DAsync(plan, stream))


def garbage(device: Device, size: int) -> Memory:
    """New memory that reads as NaN in every float type."""
    memory = Memory(device, size)
    checked(driver.cuMemsetD8Async(memory.address, 0xFF, size, 0))
    synchronize(0)
    return memory
