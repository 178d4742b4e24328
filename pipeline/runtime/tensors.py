"""Callers' CUDA tensors: read in place, and answered with tensors of the same library, which is never imported here."""

import ctypes
import sys
from typing import Any

import numpy as np

from pipeline.plugins.errors import BertfuseError
from pipeline.runtime import cuda
from pipeline.runtime.program import Shape

_DLPACK_CUDA = 2
_LEGACY_STREAM = 1  # DLPack's and the driver's name for the default stream
_INT32_MAX = 2**31 - 1


def on_gpu(value: Any) -> bool:
    if (is_cuda := getattr(value, "is_cuda", None)) is not None:
        return is_cuda
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _DLPACK_CUDA


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


_capsule_content = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ArrayLibrary:
    """Any library with DLPack and NumPy's names, such as CuPy or JAX. Work goes on the default stream."""

    def __init__(self, module: Any, device: int) -> None:
        self._module, self._device = module, device

    def stream(self) -> int:
        return _LEGACY_STREAM

    def device_of(self, tensor: Any) -> int:
        return tensor.__dlpack_device__()[1]

    def is_integral(self, tensor: Any) -> bool:
        return np.dtype(tensor.dtype).kind in "biu"

    def _converted(self, tensor: Any, dtype: np.dtype) -> Any:
        if dtype == np.int32 and tensor.dtype.itemsize >= 4 and self.is_integral(tensor):
            tensor = tensor.clip(None, _INT32_MAX).clip(-1 if tensor.dtype.kind == "i" else 0, None)
        return self._exact(tensor.astype(dtype).ravel().copy().reshape(tensor.shape), dtype)

    def _exact(self, tensor: Any, dtype: np.dtype) -> Any:
        if tensor.dtype != dtype:
            raise BertfuseError(f"the engine needs {dtype} tensors, which {self._module.__name__} is set not to make")
        return tensor

    def _address(self, tensor: Any) -> int | None:
        """None unless dense and aligned. Exporting makes our stream wait for the tensor's pending work."""
        capsule = tensor.__dlpack__(stream=_LEGACY_STREAM)
        described = _capsule_content(capsule, b"dltensor").contents
        address, stride = (described.data or 0) + described.offset, 1
        for axis in reversed(range(described.rank if described.strides else 0)):
            if described.shape[axis] > 1 and described.strides[axis] != stride:
                return None
            stride *= described.shape[axis]
        return None if address % cuda.ALIGNMENT else address

    def dense(self, tensor: Any, dtype: np.dtype) -> tuple[Any, int]:
        """The tensor or a copy, of this type, dense and aligned, and its address. An id too large stays too large."""
        if tensor.dtype != dtype or (address := self._address(tensor)) is None:
            tensor = self._converted(tensor, dtype)
            address = self._address(tensor)
        assert address is not None
        return tensor, address

    def empty(self, shape: Shape, dtype: np.dtype, like: Any) -> tuple[Any, int]:
        return self.dense(self._exact(self._module.empty_like(like, dtype, shape=shape), dtype), dtype)

    def finish(self, tensor: Any, event: Any) -> Any:
        """Orders the library's own stream after ours."""
        return self._module.from_dlpack(_Finished(tensor, event))


class _Finished:
    """A tensor that our stream is still writing. Whoever imports it waits for that on their own stream."""

    def __init__(self, tensor: Any, event: Any) -> None:
        self._tensor, self._event = tensor, event
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if stream != -1:
            self._event.hold(stream or _LEGACY_STREAM)
        return self._tensor.__dlpack__(stream=stream, **options)


class Torch:
    """PyTorch, on its current stream. Its own methods say what DLPack would, several times faster."""

    def __init__(self, module: Any, device: int) -> None:
        self._torch, self._index, self._device = module, device, module.device("cuda", device)
        self._dtypes: dict[np.dtype, Any] = {}

    def _dtype(self, dtype: np.dtype) -> Any:
        if dtype not in self._dtypes:
            self._dtypes[dtype] = getattr(self._torch, dtype.name)
        return self._dtypes[dtype]

    def stream(self) -> int:
        return self._torch.cuda.current_stream(self._index).cuda_stream

    def device_of(self, tensor: Any) -> int:
        return tensor.get_device()

    def is_integral(self, tensor: Any) -> bool:
        return not (tensor.is_floating_point() or tensor.is_complex())

    def dense(self, tensor: Any, dtype: np.dtype) -> tuple[Any, int]:
        wanted, address = self._dtype(dtype), tensor.data_ptr()
        if tensor.dtype is wanted and not address % cuda.ALIGNMENT and tensor.is_contiguous():
            return tensor, address
        if dtype == np.int32 and self.is_integral(tensor):
            tensor = tensor.long().clamp(-1, _INT32_MAX)
        tensor = tensor.to(wanted, copy=True, memory_format=self._torch.contiguous_format)
        return tensor, tensor.data_ptr()

    def empty(self, shape: Shape, dtype: np.dtype, like: Any) -> tuple[Any, int]:
        tensor = self._torch.empty(shape, dtype=self._dtype(dtype), device=self._device)
        return tensor, tensor.data_ptr()

    def finish(self, tensor: Any, event: Any) -> Any:
        return tensor


def library_of(tensor: Any, device: int) -> ArrayLibrary | Torch:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(tensor, torch.Tensor):
        return Torch(torch, device)
    if hasattr(tensor, "__array_namespace__"):
        return ArrayLibrary(tensor.__array_namespace__(), device)
    module = sys.modules[type(tensor).__module__.split(".")[0]]
    if not hasattr(module, "from_dlpack") or not hasattr(module, "empty_like"):
        raise BertfuseError(f"{module.__name__} cannot make result tensors: pass PyTorch, CuPy or JAX tensors")
    return ArrayLibrary(module, device)


def to_host(tensor: Any, dtype: np.dtype, library: ArrayLibrary | Torch) -> np.ndarray:
    tensor, address = library.dense(tensor, dtype)
    array = np.empty(tuple(tensor.shape), dtype)
    cuda.copy(array.ctypes.data, address, array.nbytes, library.stream())
    cuda.synchronize(library.stream())
    return array


def to_gpu(array: np.ndarray, like: Any, library: ArrayLibrary | Torch) -> Any:
    (tensor, address), dense = library.empty(array.shape, array.dtype, like), np.ascontiguousarray(array)
    cuda.copy(address, dense.ctypes.data, dense.nbytes, library.stream())
    cuda.synchronize(library.stream())
    return tensor
