"""Attention's parts and the gate: in Triton's interpreter against the ops' bodies, and on a GPU at real sizes."""

import functools
import itertools

import numpy as np
import pytest

from pipeline.passes.lowering.reference import as_reference
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.kernels.configs import Tile
from pipeline.plugins.launches import attention, gemm, sm90_attention, sm90_gemm, tiles
from pipeline.plugins.launches.attention import PortableTile
from pipeline.plugins.launches.tiles import TileShape
from pipeline.plugins.plan import Expr
from pipeline.runtime import cuda
from tests.attending import BOTH_TERMS, Parts, attention_model, paddings, some_answers
from tests.graphs import Builder, assert_close, feeds_for, lowered_for, on_gpu, open_library, reference
from tests.test_kernels import _INTERPRETER

SMALL = {
    "grouped heads": Parts(4, 16, kv_heads=2, back=1, ahead=1),
    "window": Parts(1, 16, back=5, ahead=20),
    "wide window": Parts(1, 16, back=40, ahead=30, rotary=True),
    "only back": Parts(1, 16, back=0),
    "causal": Parts(2, 16, kv_heads=1, ahead=0, rotary=True, head_norm=True),
    "endless reach": Parts(1, 16, back=2**31 - 1, ahead=2**31 - 1),
    "head norm at an awkward size": Parts(2, 24, head_norm=True, rotary=True),
    "window and bias": Parts(1, 16, back=9, ahead=9, bias=True),
    "position terms": Parts(2, 16, terms=BOTH_TERMS),
    "one term and all else": Parts(2, 24, 1, 20, 7, rotary=True, head_norm=True, terms=BOTH_TERMS[1:], bias=True),
}
REAL = {
    "modernbert global": Parts(12, 64, rotary=True),
    "modernbert local": Parts(12, 64, back=64, ahead=64, rotary=True),
    "granite local": Parts(12, 32, back=64, ahead=64, rotary=True),
    "llama": Parts(9, 64, kv_heads=3, ahead=0, rotary=True, head_norm=True),
    "qwen": Parts(16, 128, kv_heads=8, ahead=0, rotary=True, head_norm=True),
    "gemma": Parts(3, 256, kv_heads=1, back=256, ahead=256, rotary=True, head_norm=True),
    "deberta": Parts(12, 64, terms=BOTH_TERMS),
}
TOLERANCES = {"fp16": 4e-3, "bf16": 4e-2, "fp32": 2e-5}


def interpreted(model, feeds, precision="fp16", features=89):
    from tests.interpreter import interpret

    shape = next(iter(feeds.values())).shape[:2]
    return interpret(lowered_for(model, precision, feeds), feeds, Architecture(features, features), *shape)


@_INTERPRETER
@pytest.mark.parametrize(
    ("name", "length", "packed"),
    [
        *((name, 70, True) for name in SMALL),
        *((name, 21, True) for name in ("causal", "head norm at an awkward size", "one term and all else")),
        *((name, 37, False) for name in ("causal", "window", "one term and all else")),
    ],
)
def test_parts_match_the_body_under_any_padding(name, length, packed, monkeypatch):
    """Small tiles, so that few tokens reach every kind of chunk."""
    monkeypatch.setattr(attention, "_portable_tiles", lambda *_: (PortableTile(16, 16),) * 2)
    monkeypatch.setattr(attention, "_MOST_PREPARED_IN_ATTENTION", 32)
    model, feeds = attention_model(SMALL[name], length, packed=packed), feeds_for(paddings(length))
    found, wanted = interpreted(model, feeds), reference(model, feeds)
    assert_close(found["context"], wanted["context"], feeds["attention_mask"] if packed else None)
    assert_close(found["pooled"], wanted["pooled"])
    for ids, mask, context in zip(*feeds.values(), wanted["context"], strict=True):
        assert_close(some_answers(model, ids, mask, np.arange(length)), context, tolerance=2e-5)


@_INTERPRETER
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_widest_heads(precision):
    model, feeds = attention_model(REAL["gemma"], 9), feeds_for(paddings(9)[3:4])
    found, wanted = interpreted(model, feeds, precision), reference(model, feeds)
    assert_close(found["context"], wanted["context"], feeds["attention_mask"], TOLERANCES[precision])


def gate_model(width, activation, depth=48):
    b = Builder()
    return b.model(y=b.fc(b.fc(b.embedding(depth), width, activation, gated=True), 32))


def assert_gate_right(found, model, feeds, precision):
    """In 8 bits, a value that the kernel and the body round differently moves by a whole step, but few do."""
    if precision in TOLERANCES:
        assert_close(found, reference(model, feeds)["y"], tolerance=TOLERANCES[precision])
    else:
        wanted = reference(as_reference(lowered_for(model, precision, feeds)), feeds)["y"]
        assert_close(found, wanted, tolerance=0.15)
        assert np.median(np.linalg.norm(found - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)) < 0.02


@_INTERPRETER
@pytest.mark.parametrize(
    ("width", "activation", "precision", "features", "shape"),
    [
        (8, "gelu", "fp16", 89, (1, 3)),
        (72, "silu", "fp32", 89, (2, 35)),
        (136, "gelu_tanh", "fp16", 100, (1, 130)),
        (80, "silu", "int8", 89, (1, 9)),
        (336, "gelu", "fp8", 89, (1, 60)),
    ],
)
def test_gate(width, activation, precision, features, shape, monkeypatch):
    if features == 100:  # tall tiles, which TMA stores
        monkeypatch.setattr(tiles, "ranked", lambda *_: [Tile(128, 128, 64, stages=3)])
    model, feeds = gate_model(width, activation), {"input_ids": feeds_for(np.ones(shape))["input_ids"]}
    assert_gate_right(interpreted(model, feeds, precision, features)["y"], model, feeds, precision)


def sampled_errors(model, feeds, found):
    """The worst of each sequence, over its first and last tokens, others at all places in a tile, and its token 0."""
    errors = []
    for ids, mask, context, pooled in zip(*feeds.values(), found["context"], found["pooled"], strict=True):
        real = np.flatnonzero(mask)
        queries = np.unique(np.concatenate([real[:8], real[-8:], real[:: len(real) // 128 * 2 + 1]]))
        wanted = some_answers(model, ids, mask, np.append(queries, 0))
        missed = np.linalg.norm(np.vstack([context[queries], pooled]) - wanted, axis=1)
        errors.append(np.max(missed / np.maximum(np.linalg.norm(wanted, axis=1), 1)))
    return np.array(errors)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return open_library(tmp_path_factory.mktemp("library"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "precision", "features", "longest"),
    [
        *((name, "fp16", None, 16384 if name in ("modernbert local", "qwen") else 8192) for name in REAL),
        *((name, "bf16", None, 1000) for name in ("modernbert local", "qwen", "gemma")),
        *((name, "fp16", 89, 1000) for name in ("modernbert local", "qwen", "gemma")),
        *((name, "fp32", None, 1000) for name in ("qwen", "deberta")),
    ],
)
def test_real_attention_on_a_gpu(name, precision, features, longest, library, monkeypatch):
    monkeypatch.setattr(gemm, "BOUNDS", ())
    for module in (attention, sm90_attention):  # few sequences then reach the variants for a full GPU
        monkeypatch.setattr(module, "PROCESSORS", Expr.of(40))
    model = attention_model(REAL[name], longest)
    executor = on_gpu(model, library, 5, longest, precision, features)
    masks = [paddings(1)[:1], paddings(128)[3:4], paddings(300)[2:3], paddings(33), paddings(127)]
    for mask in [*masks, paddings(513), paddings(longest)[[0, 3]]]:
        feeds = feeds_for(mask)
        found = executor.run_arrays(feeds)
        assert np.isfinite(found["context"]).all()
        assert sampled_errors(model, feeds, found).max() <= TOLERANCES[precision], mask.shape


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "shape"),
    [
        *(("fp16", shape) for shape in (None, *(each for each in tiles.SM90_SHAPES if each.split_k == 1))),
        *((precision, shape) for precision in ("fp8", "int8") for shape in (None, TileShape(128, 224, 64))),
        *((precision, TileShape(128, 192, 64, cluster_m=2, ping_pong=True)) for precision in ("bf16", "fp8", "int8")),
    ],
    ids=str,
)
def test_gate_on_a_gpu(precision, shape, library, monkeypatch):
    """With each tile of the sm_90 kernel, and with the portable kernel."""

    def choose(problem, rows):
        return tiles.sm90_tile(problem, shape) if shape and problem.epilogue.gated else tiles.fastest(problem, rows)

    if shape and cuda.device_at(0).arch != "sm_90":
        pytest.skip("these tiles are for sm_90")
    monkeypatch.setattr(gemm, "BOUNDS", ())
    model, feeds = gate_model(336, "gelu", 64), {"input_ids": feeds_for(np.ones((3, 129)))["input_ids"]}
    found = on_gpu(model, library, 3, 129, precision, None if shape else 89, feeds, choose).run_arrays(feeds)["y"]
    assert_gate_right(found, model, feeds, precision)


@pytest.mark.gpu
@pytest.mark.parametrize(("head_size", "precision"), [(32, "fp16"), (64, "fp16"), (128, "fp16"), (256, "bf16")])
def test_projection_prepares_heads_with_each_tile(head_size, precision, library, monkeypatch):
    """Tiles start at every kind of head, and the last of a row overlaps the one before."""
    if cuda.device_at(0).arch != "sm_90":
        pytest.skip("these tiles are for sm_90")
    monkeypatch.setattr(gemm, "BOUNDS", ())
    monkeypatch.setattr(sm90_gemm, "PROCESSORS", Expr.of(4))  # so that each block has many tiles
    parts = Parts(9, head_size, kv_heads=3, rotary=True, head_norm=True)
    model, feeds, candidates = attention_model(parts, 205, width=192), feeds_for(paddings(205)), {}

    def choose(rank, problem, rows):
        assert problem.epilogue.heads
        candidates.update(dict.fromkeys(tiles.ranked(problem, 1024)))
        return list(candidates)[rank]

    for rank in itertools.takewhile(lambda rank: rank < max(len(candidates), 1), itertools.count()):
        executor = on_gpu(model, library, 5, 205, precision, choose=functools.partial(choose, rank))
        assert sampled_errors(model, feeds, executor.run_arrays(feeds)).max() <= TOLERANCES[precision], rank
