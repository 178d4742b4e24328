"""Fused graphs made straight from the ops, and the ways to run them."""

import itertools

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.backends import direct
from pipeline.calibration.measuring import measure_ranges
from pipeline.passes import lowering
from pipeline.passes.io import cpu
from pipeline.passes.ir.graph import tidy
from pipeline.passes.ir.model import Model
from pipeline.passes.ir.rewrite import feeding
from pipeline.passes.lowering.quantisation import Quantisation
from pipeline.plugins import ops
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.dtypes import EIGHT_BITS, PRECISIONS
from pipeline.plugins.launches import tiles
from pipeline.plugins.launches.attaching import attach_kernels
from pipeline.plugins.native import host, library
from pipeline.runtime import cuda
from pipeline.runtime.executor import Executor

WORDS = 100


class Builder:
    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.nodes, self.inputs, self._count = [], [], itertools.count()

    def input(self, name, dtype=np.int64, *width):
        self.inputs.append(gs.Variable(name, dtype, ["batch", "sequence", *width]))
        return self.inputs[-1]

    def constant(self, values):
        return gs.Constant(f"weight{next(self._count)}", np.asarray(values, np.float32))

    def weight(self, *shape, scale=0.1, around=0):
        """Exact in FP16, so that only the arithmetic differs from the reference."""
        return self.constant((around + scale * self.random.standard_normal(shape, np.float32)).astype(np.float16))

    def add(self, node, *shape):
        self.nodes.append(node)
        return feeding(node, f"{node.op}{next(self._count)}", np.float32, list(shape))

    def norm(self, width):
        return {"gamma": self.weight(width, around=1), "beta": self.weight(width)}

    def fc(self, x, width, activation="none", gain=1.0):
        kernel = self.weight(width, x.shape[-1], scale=gain * x.shape[-1] ** -0.5)
        return self.add(
            ops.FC(x=x, kernel=kernel, bias=self.weight(width), activation=activation), *x.shape[:-1], width
        )

    def embedding(self, width, longest=512, words=WORDS, **more):
        tables = {"word_embeddings": self.weight(words, width), "position_embeddings": self.weight(longest, width)}
        node = ops.EmbLayerNorm(input_ids=self.input("input_ids"), **tables, **self.norm(width), **more)
        return self.add(node, None, None, width)

    def layer(self, x, heads, mask, activation="gelu", wider=4, **more):
        width = x.shape[-1]
        scale = (width // heads) ** -0.5
        attention = ops.QKVToContext(
            qkv=self.fc(x, 3 * width, gain=1.3), mask=mask, num_heads=heads, scale=scale, **more
        )
        context = self.add(attention, *x.shape)
        x = self.add(ops.SkipLayerNorm(x=self.fc(context, width, gain=0.5), skip=x, **self.norm(width)), *x.shape)
        down = self.fc(self.fc(x, wider * width, activation), width)
        return self.add(ops.SkipLayerNorm(x=down, skip=x, **self.norm(width)), *x.shape)

    def pool(self, x, mode, mask=None):
        return self.add(ops.Pool(x=x, mask=mask, mode=mode), None, x.shape[-1])

    def model(self, **outputs):
        for name, tensor in outputs.items():
            tensor.name = name
        graph = gs.Graph(self.nodes, self.inputs, list(outputs.values()), opset=ops.OLDEST_OPSET)
        tidy(graph)
        return Model(graph)


def encoder(width=64, heads=2, layers=1, words=WORDS, **layer):
    """Hidden states and a pooler, like BertModel."""
    b = Builder()
    x, mask = b.embedding(width, words=words), b.input("attention_mask")
    for _ in range(layers):
        x = b.layer(x, heads, mask, **layer)
    return b.model(hidden=x, pooled=b.fc(b.pool(x, "first"), width, "tanh"))


def feeds_for(mask, seed=0):
    mask = np.array([list(map(int, row)) for row in mask] if isinstance(mask[0], str) else mask, np.int64)
    return {"input_ids": np.random.default_rng(seed).integers(0, WORDS, mask.shape), "attention_mask": mask}


def ragged(*lengths):
    return np.arange(max(lengths)) < np.array(lengths)[:, None]


def reference(model, feeds):
    return cpu.run_checked(cpu.open_session(model), feeds)


def assert_close(found, wanted, real=None, tolerance=4e-3):
    """Each vector on its own, against its length."""
    assert found.shape == wanted.shape
    assert found.dtype == wanted.dtype
    assert np.isfinite(found).all()
    if real is not None and found.ndim == 3:
        assert not found[real == 0].any()
        found, wanted = found[real != 0], wanted[real != 0]
    errors = np.linalg.norm(found - wanted, axis=-1) / np.maximum(np.linalg.norm(wanted, axis=-1), 1)
    assert errors.max(initial=0) <= tolerance


def lowered_for(model, precision, feeds=None):
    """In 8 bits, every GEMM that can be is quantised, calibrated on these feeds."""

    def everything(restructured):
        return Quantisation(EIGHT_BITS[precision], measure_ranges(restructured, [feeds]))

    return lowering.lower(model, PRECISIONS[precision], everything if precision in EIGHT_BITS else None).model


def open_library(folder):
    (folder / library.NAME).write_bytes(library.build_library())
    return host.Library(folder / library.NAME)


def on_gpu(model, plugins, batch, sequence, precision="fp16", features=None, feeds=None, choose=tiles.fastest):
    """An executor of the compiled plugins. `features` selects an older GPU's kernels."""
    device = cuda.device_at(0)
    here = Architecture.named(device.arch)
    lowered = lowered_for(model, precision, feeds)
    target = Architecture(here.capability, features or here.features)
    attach_kernels(lowered.graph, target, batch, sequence, choose=choose)
    with device:
        return Executor(direct.stages_of(lowered, plugins, device, {}), [t.name for t in model.graph.outputs], device)
