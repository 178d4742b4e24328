"""The element types that plugins take, as each party spells them."""

from collections.abc import Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
import onnx_graphsurgeon as gs


class Spelling(NamedTuple):
    tensorrt: int  # DataType
    triton: str
    tensor_map: int  # CUtensorMapDataType


Arrays = Mapping[str, np.ndarray]

FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)  # only inside other tensors: TensorRT has rules of its own for it
INT8 = np.dtype(np.int8)  # likewise
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
UNKNOWN = np.dtype(np.void)

SPELLINGS: dict[np.dtype, Spelling] = {
    FLOAT32: Spelling(0, "fp32", 7),
    FLOAT16: Spelling(1, "fp16", 6),
    FLOAT8: Spelling(6, "fp8e4nv", 0),
    INT8: Spelling(2, "i8", 0),
    INT32: Spelling(3, "i32", 3),
    BFLOAT16: Spelling(7, "bf16", 9),
    INT64: Spelling(8, "i64", 5),
}
PRECISIONS: dict[str, np.dtype] = {"fp16": FLOAT16, "bf16": BFLOAT16, "fp32": FLOAT32, "fp8": FLOAT16, "int8": FLOAT16}
EIGHT_BITS: dict[str, np.dtype] = {"fp8": FLOAT8, "int8": INT8}  # what the GEMMs of these precisions read
TENSOR_TYPES = SPELLINGS.keys() - EIGHT_BITS.values()  # what a plugin's own inputs and output may be


def dtype_of(tensor: gs.Tensor) -> np.dtype:
    """graphsurgeon gives ONNX's code for the types that NumPy lacks."""
    dtype = tensor.values.dtype if isinstance(tensor, gs.Constant) else tensor.dtype
    if isinstance(dtype, int):
        return onnx.helper.tensor_dtype_to_np_dtype(dtype) if dtype else UNKNOWN
    return UNKNOWN if dtype is None else np.dtype(dtype)


def type_code(dtype: np.dtype) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(dtype)
