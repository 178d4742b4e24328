"""Hard numbers, at each place in an engine where they can turn up: in Triton's interpreter, and on a GPU."""

import math

import numpy as np
import pytest

from pipeline.passes.fusion import fuse_model
from pipeline.passes.io.reading import read_model
from pipeline.plugins import ops
from tests import spellings
from tests.graphs import Builder, assert_close, encoder, feeds_for, reference
from tests.test_kernels import MASKS, run  # noqa: F401

# ruff: noqa: F811

WIDTH, BETA = 768, 0.25
ROWS = np.float32([[8000, -8000] * 384, [256] * 767 + [255], [100.1] * 768])
NORMAL = np.float32([[1, -1] * 384, [0.036108] * 767 + [-27.6948], [0] * 768])


def plain_norm(b):
    return {"gamma": b.constant([1] * WIDTH), "beta": b.constant([BETA] * WIDTH), "epsilon": 1e-12}


def assert_normal(found):
    np.testing.assert_allclose(found[0] - BETA, NORMAL, rtol=1e-3, atol=1e-3)


def test_hard_rows_in_the_embedding(run):
    b = Builder()
    tables = {"word_embeddings": b.constant(ROWS), "position_embeddings": b.constant(0 * ROWS)}
    y = b.add(ops.EmbLayerNorm(input_ids=b.input("ids"), **tables, **plain_norm(b)), None, None, WIDTH)
    assert_normal(run(b.model(y=y), {"ids": np.array([[0, 1, 2]])})["y"])


@pytest.mark.parametrize("source", ["product", "skip"])
def test_hard_rows_in_a_norm_after_a_gemm(run, source):
    """Lowering folds such a norm into the GEMMs around it. Token i picks column i of the kernel."""
    b = Builder()
    kernel = np.pad(ROWS.T, [(0, 0), (0, 61)]) * (source == "product")
    fc = ops.FC(x=b.input("x", np.float32, 64), kernel=b.constant(kernel), bias=b.constant([0] * WIDTH))
    norm = ops.SkipLayerNorm(x=b.add(fc, None, None, WIDTH), skip=b.input("skip", np.float32, WIDTH), **plain_norm(b))
    feeds = {"x": np.eye(3, 64, dtype=np.float32)[None], "skip": ROWS[None] * (source == "skip")}
    reader = ops.FC(x=b.add(norm, None, None, WIDTH), kernel=b.constant(np.eye(WIDTH)), bias=b.constant([0] * WIDTH))
    assert_normal(run(b.model(y=b.add(reader, None, None, WIDTH)), feeds)["y"])


@pytest.mark.parametrize("fill", [-1e4, float(np.finfo(np.float32).min), -math.inf])
def test_any_mask_fill_gives_the_same_real_tokens_in_fp16(run, fill, tmp_path):
    model = read_model(spellings.export(tmp_path / "model.onnx", mask=spellings.additive_mask(fill)))
    feeds = feeds_for(MASKS)
    (wanted,) = reference(model, feeds).values()
    fuse_model(model)
    (found,) = run(model, feeds).values()
    assert_close(found, wanted, feeds["attention_mask"])


def test_scores_past_fp16_are_the_same_on_every_run(run):
    b = Builder()
    node = ops.QKVToContext(qkv=b.input("qkv", np.float32, 192), num_heads=1, scale=0.125)
    model, feeds = b.model(y=b.add(node, None, None, 64)), {"qkv": b.weight(2, 130, 192, scale=400).values}
    first = run(model, feeds)["y"]
    assert np.isfinite(first).all()
    np.testing.assert_array_equal(run(model, feeds)["y"], first)


def test_ids_under_the_masks_zeros_change_nothing(run):
    model, feeds = encoder(), feeds_for(MASKS)
    others = np.where(feeds["attention_mask"], feeds["input_ids"], feeds_for(MASKS, seed=1)["input_ids"])
    np.testing.assert_array_equal(run(model, feeds | {"input_ids": others})["hidden"], run(model, feeds)["hidden"])


@pytest.mark.parametrize(("name", "bad"), [("types", 2), ("types", -1), ("positions", 512), ("positions", 2**32)])
def test_bad_type_or_position_gives_nan_for_its_sequence_alone(run, name, bad):
    b = Builder()
    given = {"token_type_ids": b.input("types"), "position_ids": b.input("positions")}
    x = b.embedding(32, token_type_embeddings=b.weight(2, 32), **given)
    model, feeds = b.model(hidden=b.layer(x, 1, b.input("attention_mask"))), feeds_for(MASKS[:3])
    feeds |= {"types": feeds["input_ids"] % 2, "positions": np.tile(np.arange(5), (3, 1))}
    wanted = reference(model, feeds)["hidden"]
    feeds[name][1, 3] = bad
    found = run(model, feeds)["hidden"]
    assert np.isnan(found[1, 2:]).all()
    assert_close(found[::2], wanted[::2], feeds["attention_mask"][::2])
