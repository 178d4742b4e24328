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
from pipeline.plugins.launches.attaching import attach_kernels
from pipeline.plugins.native import host, library
from pipeline.plugins.ops.attention import rotary_table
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

    def norm(self, width, kind="layer"):
        return {"gamma": self.weight(width, around=1), "beta": self.weight(width), "norm": kind}

    def normalised(self, x, kind="layer"):
        return self.add(ops.FinishNorm(x=x, **self.norm(x.shape[-1], kind), epsilon=1e-6), *x.shape)

    def fc(self, x, width, activation="none", gain=1.0, gated=False):
        rows = width * (1 + gated)
        kernel = self.weight(rows, x.shape[-1], scale=gain * x.shape[-1] ** -0.5)
        node = ops.FC(x=x, kernel=kernel, bias=self.weight(rows), activation=activation, gated=int(gated))
        return self.add(node, *x.shape[:-1], width)

    def rotary(self, head_size, longest=512, theta=10000.0):
        angles = np.arange(longest)[:, None] * theta ** -(np.arange(0, head_size, 2) / head_size)
        return self.constant(rotary_table(np.cos(angles), np.sin(angles)))

    def head_norm(self, head_size):
        gammas = {role: self.weight(head_size, around=1) for role in ("query_gamma", "key_gamma")}
        return {**gammas, "head_epsilon": 1e-6}

    def position_terms(self, heads, head_size, longest=512, buckets=16):
        """DeBERTa's: a bucket for each near distance, and shared ones further off."""
        distance = np.arange(1 - longest, longest)
        bucket = np.clip(buckets // 2 - np.sign(distance) * np.round(2 * np.log1p(abs(distance))), 0, buckets - 1)
        terms = {r: self.weight(heads, buckets, head_size, scale=0.7) for r in ("position_keys", "position_queries")}
        return {**terms, "distance_buckets": gs.Constant(f"weight{next(self._count)}", bucket.astype(np.int32))}

    def attention(self, x, heads, mask, head_size=None, **more):
        """With its projection. `more` is the op's other operands and attributes."""
        size = head_size or x.shape[-1] // heads
        qkv = self.fc(x, (heads + 2 * (more.get("num_kv_heads") or heads)) * size, gain=1.3)
        node = ops.QKVToContext(qkv=qkv, mask=mask, num_heads=heads, scale=size**-0.5, **more)
        return self.add(node, *x.shape[:-1], heads * size)

    def words(self, width, words=WORDS, kind=None, **more):
        """Embeddings with no position table, and no norm unless its kind is given."""
        table = {"input_ids": self.input("input_ids"), "word_embeddings": self.weight(words, width)}
        node = ops.EmbLayerNorm(**table, **self.norm(width, kind), **more) if kind else ops.Embedding(**table, **more)
        return self.add(node, None, None, width)

    def pre_norm_layer(
        self, x, heads, mask, kind="layer", activation="gelu", gated=True, wider=2, bare=False, both_sides=False, **more
    ):
        """A `bare` layer has no norm before its attention. Gemma's has norms on `both_sides` of each block."""

        def added(branch, skip):
            return self.add(
                ops.Residual(x=self.normalised(branch, kind) if both_sides else branch, skip=skip), *x.shape
            )

        width = x.shape[-1]
        context = self.attention(x if bare else self.normalised(x, kind), heads, mask, **more)
        x = added(self.fc(context, width, gain=0.5), x)
        return added(
            self.fc(self.fc(self.normalised(x, kind), round(wider * width), activation, gated=gated), width), x
        )

    def embedding(self, width, longest=512, words=WORDS, **more):
        tables = {"word_embeddings": self.weight(words, width), "position_embeddings": self.weight(longest, width)}
        node = ops.EmbLayerNorm(input_ids=self.input("input_ids"), **tables, **self.norm(width), **more)
        return self.add(node, None, None, width)

    def layer(self, x, heads, mask, activation="gelu", wider=4, gated=False, **more):
        width, context = x.shape[-1], self.attention(x, heads, mask, **more)
        x = self.add(ops.SkipLayerNorm(x=self.fc(context, width, gain=0.5), skip=x, **self.norm(width)), *x.shape)
        down = self.fc(self.fc(x, wider * width, activation, gated=gated), width)
        return self.add(ops.SkipLayerNorm(x=down, skip=x, **self.norm(width)), *x.shape)

    def pool(self, x, mode, mask=None):
        return self.add(ops.Pool(x=x, mask=mask, mode=mode), None, x.shape[-1])

    def chosen(self, x, mode, padding_id=0):
        ids = next(tensor for tensor in self.inputs if tensor.name == "input_ids") if mode == "last_word" else None
        return self.add(ops.Pool(x=x, input_ids=ids, mode=mode, padding_id=padding_id), None, x.shape[-1])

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


FAMILIES = ("modernbert", "nomic", "megatron", "qwen", "gemma", "deberta")


def family(name, width=64, heads=2, layers=2, head_size=None, longest=512, reach=3, words=WORDS):
    """Hidden states and a pooled vector, from the parts that a family of models is made of."""
    b, size = Builder(), head_size or width // heads
    rotary, window = b.rotary(size, longest), {"reach_back": reach, "reach_ahead": reach}
    if name in ("megatron", "deberta"):
        table = {"position_embeddings": b.weight(longest, width)} if name == "megatron" else {"kind": "layer"}
        x = b.words(width, words, **table)
    else:
        kind = "layer" if name in ("modernbert", "nomic") else None
        x = b.words(width, words, kind, word_scale=8.0 if name == "gemma" else 1.0)
    mask = b.input("attention_mask")
    for index in range(layers):
        common = {"x": x, "heads": heads, "mask": mask, "head_size": size}
        llama = {**common, "kind": "rms", "rotary": rotary, "num_kv_heads": max(heads // 2, 1), **b.head_norm(size)}
        local = window if index % 2 else {}
        match name:
            case "modernbert":
                x = b.pre_norm_layer(**common, bare=index == 0, rotary=rotary, **local)
            case "nomic":
                x = b.layer(**common, activation="silu", wider=2, gated=True, rotary=rotary)
            case "megatron":
                x = b.pre_norm_layer(**common, gated=False)
            case "qwen":
                x = b.pre_norm_layer(**llama, activation="silu", reach_ahead=0)
            case "gemma":
                x = b.pre_norm_layer(**llama, activation="gelu_tanh", both_sides=True, **local)
            case "deberta":
                x = b.layer(**common, **b.position_terms(heads, size, longest))
    if name not in ("nomic", "deberta"):
        x = b.normalised(x, "rms" if name in ("qwen", "gemma") else "layer")
    return b.model(hidden=x, pooled=b.pool(x, "last_real" if name == "qwen" else "mean", mask))


def pre_norm(kind="layer", layers=2, head=None, width=64, **layer):
    """A pre-norm model with plain attention. `head` makes the outputs of the last norm's."""
    b = Builder()
    x, mask = b.words(width, position_embeddings=b.weight(512, width)), b.input("attention_mask")
    for _ in range(layers):
        x = b.pre_norm_layer(x, 2, mask, kind, **{"gated": False, **layer})
    x = b.normalised(x, kind)
    return b.model(**(head(b, x, mask) if head else {"hidden": x}))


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


def on_gpu(model, plugins, batch, sequence, precision="fp16", features=None, feeds=None, choose=lambda *_: None):
    """An executor of the compiled plugins. `features` selects an older GPU's kernels."""
    device = cuda.device_at(0)
    here = Architecture.named(device.arch)
    lowered = lowered_for(model, precision, feeds)
    target = Architecture(here.capability, features or here.features)
    attach_kernels(lowered.graph, target, batch, sequence, choose=choose)
    with device:
        return Executor(direct.stages_of(lowered, plugins, device), [t.name for t in model.graph.outputs], device)
