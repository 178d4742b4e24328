"""Every kernel variant on a GPU, at the edges of its tiles. scripts/sanitize runs these under compute-sanitizer.

Buffers start as NaN, and each batch of several rows has one of garbage ids.
"""

import numpy as np
import pytest

from pipeline.passes.lowering import as_reference
from pipeline.plugins.launches import attention, gemm, tiles
from pipeline.runtime import cuda
from tests.graphs import assert_close, encoder, feeds_for, lowered_for, on_gpu, open_library, ragged, reference

pytestmark = pytest.mark.gpu
TOLERANCES = {"fp16": 6e-3, "bf16": 5e-2, "fp8": 0.2, "int8": 0.08}
EXAMPLES = feeds_for(ragged(*[1, 2, 3, 10, 100] * 12, 250))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return open_library(tmp_path_factory.mktemp("library"))


def assert_right_at(shapes, model, precision, library, **options):
    largest = map(max, zip(*shapes, strict=True))
    executor, random = on_gpu(model, library, *largest, precision, feeds=EXAMPLES, **options), np.random.default_rng(0)
    for batch, sequence in shapes:
        mask = random.random((5, sequence)) < np.array([[1], [0.9], [1], [0.2], [0.7]])
        mask[:, 0] = True
        distinct, rows = feeds_for(mask), np.arange(batch) % 5
        feeds, good = {name: array[rows] for name, array in distinct.items()}, np.arange(batch) != 1
        feeds["input_ids"][~good] = random.integers(-(2**63), 2**63, sequence)
        found = executor.run_arrays(feeds)
        assert np.isnan(found["pooled"][~good]).all()
        for name, wanted in reference(model, distinct).items():
            assert_close(found[name][good], wanted[rows][good], mask[rows][good], TOLERANCES[precision])
    return executor


@pytest.mark.parametrize("precision", ["fp16", "fp8", "int8"])
@pytest.mark.parametrize("shape", tiles.HOPPER_SHAPES, ids=lambda shape: "-".join(map(str, shape)))
def test_hopper_tile(shape, precision, library, monkeypatch):
    def choose(problem, rows):
        tile = tiles.hopper_tile(problem, *shape)
        fits = tile.stages >= 3 and (tile.parts == 1 or problem.adds_skip) and problem.itemsize <= 2
        return tile if fits else tiles.fastest(problem, rows)

    if cuda.device_at(0).arch != "sm_90":
        pytest.skip("these kernels are for sm_90")
    monkeypatch.setattr(gemm, "BOUNDS", ())
    monkeypatch.setattr(attention, "SLOTS", {})  # never one kernel with attention
    shapes = [(1, 1), (1, 63), (1, 193), (3, 85), (83, 129)]
    model = encoder(320, 5, layers=2)
    executor = assert_right_at(shapes, model, precision, library, choose=choose)
    if precision != "fp16":  # roundings part ways layer by layer, but the kernels must lose just what the bodies lose
        bodies, feeds = as_reference(lowered_for(model, precision, EXAMPLES)), feeds_for(np.ones((7, 129)), 1)
        found, meant, exact = executor.run_arrays(feeds), reference(bodies, feeds), reference(model, feeds)
        ours, theirs = (np.linalg.norm(each["hidden"] - exact["hidden"]) for each in (found, meant))
        assert ours == pytest.approx(theirs, rel=0.03)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("heads", [2, 4, 8])
def test_attention_alone_and_with_its_projection(heads, precision, library, monkeypatch):
    monkeypatch.setattr(gemm, "BOUNDS", (128, 2048))
    shapes = [(1, 1), (2, 64), (2, 129), (3, 257), (110, 65), (47, 128), (301, 21)]
    assert_right_at(shapes, encoder(128, heads, layers=2, wider=1), precision, library)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_kernels_of_older_gpus(precision, library):
    features = 89 if precision == "fp8" else 80
    shapes = [(1, 1), (1, 63), (1, 129), (3, 85), (7, 129), (29, 129)]
    assert_right_at(shapes, encoder(320, 5, layers=2), precision, library, features=features)
