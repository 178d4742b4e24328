"""Runs an ONNX file once, as a script with limits on its time and memory: trial.py FILE SECONDS BYTES."""

import itertools
import resource
import sys

import numpy as np
import onnx
import onnxruntime

LENGTHS = (512, 128, 32, 8)
OUT_OF_MEMORY = 3


def _lower(limit: int, value: int) -> None:
    soft, hard = resource.getrlimit(limit)
    resource.setrlimit(limit, (value if soft == resource.RLIM_INFINITY else min(value, soft), hard))


def _feed(argument: onnxruntime.NodeArg, length: int, value: int) -> np.ndarray:
    sizes = enumerate(argument.shape or [None, None])
    shape = [size if isinstance(size, int) and size > 0 else length if axis else 1 for axis, size in sizes]
    code = onnx.TensorProto.DataType.Value(argument.type.removeprefix("tensor(").removesuffix(")").upper())
    return np.full(shape, value, onnx.helper.tensor_dtype_to_np_dtype(code))


def main(path: str, seconds: str, size: str) -> int:
    """A graph that merely fails is no danger, and whatever runs it next reports the fault."""
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_CPU, seconds), (resource.RLIMIT_DATA, size)):
        _lower(limit, int(most))
    options, session = onnxruntime.SessionOptions(), None
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for length, value in itertools.product(LENGTHS, (1, 0)):
        try:
            session = session or onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            session.run(None, {each.name: _feed(each, length, value) for each in session.get_inputs()})
        except Exception as error:  # onnxruntime's errors share no narrower base
            if isinstance(error, MemoryError) or "bad_alloc" in str(error) or "Failed to allocate" in str(error):
                return OUT_OF_MEMORY
            if session:
                continue
        break
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
