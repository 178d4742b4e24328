"""Plain TensorRT and onnxruntime-gpu on the unfused export, where they are installed."""

import importlib.util
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from benchmarks.yardstick import milliseconds

Feeds = dict[str, torch.Tensor]


def _half_export(export: Path, fused: bool) -> Path:
    """In FP16, by onnxruntime's own tools. `fused` adds its transformer optimisations."""
    from onnxruntime.transformers import optimizer

    if not (path := export.with_name(f"half-{fused}.onnx")).exists():
        if fused:
            model = optimizer.optimize_model(str(export), "bert", use_gpu=True, opt_level=0)
        else:
            model = optimizer.BertOnnxModel(optimizer.load_model(export))
        model.convert_float_to_float16(keep_io_types=True)
        model.save_model_to_file(str(path))
    return path


def plain_tensorrt(export: Path, feeds: Feeds) -> float:
    from polygraphy.backend.trt import CreateConfig, Profile, engine_from_network, network_from_onnx_path

    profile = Profile()
    for name, tensor in feeds.items():
        profile.add(name, *[tuple(tensor.shape)] * 3)
    network = network_from_onnx_path(str(_half_export(export, fused=False)), strongly_typed=True)
    engine = engine_from_network(network, CreateConfig(profiles=[profile]))
    context, tensors = engine.create_execution_context(), dict(feeds)
    for name, tensor in feeds.items():
        context.set_input_shape(name, tuple(tensor.shape))
    for name in engine:
        tensors.setdefault(name, torch.empty(tuple(context.get_tensor_shape(name)), device="cuda"))
        context.set_tensor_address(name, tensors[name].data_ptr())
    context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
    return milliseconds(graph.replay)


def onnxruntime_gpu(export: Path, feeds: Feeds) -> float:
    session = onnxruntime.InferenceSession(_half_export(export, fused=True), providers=["CUDAExecutionProvider"])
    binding = session.io_binding()
    for name, tensor in feeds.items():
        binding.bind_input(name, "cuda", 0, np.int64, tuple(tensor.shape), tensor.data_ptr())
    for output in session.get_outputs():
        binding.bind_output(output.name, "cuda")
    return milliseconds(lambda: session.run_with_iobinding(binding))


def installed() -> dict[str, Callable[[Path, Feeds], float]]:
    found = {"tensorrt": plain_tensorrt} if importlib.util.find_spec("tensorrt") else {}
    has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    return found | ({"onnxruntime-gpu": onnxruntime_gpu} if has_cuda else {})
