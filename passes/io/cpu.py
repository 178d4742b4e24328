"""Opens models in onnxruntime, on the CPU."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime import InferenceSession

from pipeline.passes.io.query_blocks import in_blocks
from pipeline.passes.io.writing import temporary_file
from pipeline.passes.ir.model import Model
from pipeline.plugins.errors import BertfuseError

__all__ = ["InferenceSession", "open_checked", "open_session", "run_checked"]
_FATAL_ONLY = 4
_LONGEST_WHOLE = 512  # tokens: up to here, all of attention's scores are held at once


def open_session(model: Model | Path | bytes, optimise: bool = False, threads: int = 0) -> InferenceSession:
    if isinstance(model, Model):
        with temporary_file(model) as path:
            return open_session(path, optimise, threads)
    options = onnxruntime.SessionOptions()
    levels = onnxruntime.GraphOptimizationLevel
    # The higher levels bring onnxruntime's own attention fusion, which is wrong on left padding.
    options.graph_optimization_level = levels.ORT_ENABLE_BASIC if optimise else levels.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, threads
    options.enable_cpu_mem_arena = threads != 1
    # The fallback would print the model's names raw.
    return InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def open_checked(
    model: Model, optimise: bool = False, name: object = "the graph", longest: int = 0
) -> InferenceSession:
    """onnxruntime never opens a user's file itself: it would follow the file's own paths and function bodies.

    `longest` is the most tokens in a sequence that it will get.
    """
    if longest > _LONGEST_WHOLE:
        model = in_blocks(model)
    try:
        return open_session(model, optimise)
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise BertfuseError(f"onnxruntime cannot load {name}: {error}") from error


def run_checked(session: InferenceSession, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Inputs that the model does not take are ignored."""
    try:
        results = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})
    except Exception as error:
        raise BertfuseError(f"onnxruntime could not run the model on these inputs: {error}") from error
    return {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}
