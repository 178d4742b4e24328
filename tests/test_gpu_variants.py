"""Every kernel variant on a GPU, at the edges of its tiles. scripts/sanitize runs these under compute-sanitizer.

Buffers start as NaN, and each batch of several rows has one of garbage ids.
"""

import numpy as np
import pytest

from pipeline.plugins.launches import attention, gemm, hopper_gemm, tiles
from pipeline.plugins.plan import Expr
from pipeline.runtime import cuda
from tests.graphs import assert_close, encoder, feeds_for, on_gpu, open_library, ragged, reference

pytestmark = pytest.mark.gpu
TOLERANCES = {"fp16": 6e-3, "bf16": 5e-2, "fp8": 0.2, "int8": 0.08}
EXAMPLES = feeds_for(ragged(*[1, 2, 3, 10, 100] * 12, 250))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return open_library(tmp_path_factory.mktemp("library"))


@pytest.fixture(autouse=True)
def small_gpu(monkeypatch):
    """Small shapes then give each block many tiles, and reach the variants for a full GPU."""
    monkeypatch.setattr(hopper_gemm, "PROCESSORS", Expr.of(4))
    monkeypatch.setattr(attention, "PROCESSORS", Expr.of(8))
    monkeypatch.setattr(attention, "_FEWEST_MERGED_TILES", 0)


@pytest.fixture
def one_hopper_tile(monkeypatch):
    if cuda.device_at(0).arch != "sm_90":
        pytest.skip("these kernels are for sm_90")
    monkeypatch.setattr(gemm, "BOUNDS", ())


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


@pytest.mark.parametrize("precision", ["fp16", "fp8", "int8"])
@pytest.mark.parametrize(
    "shape",
    sorted({*tiles.HOPPER_SHAPES, *tiles.MEASURED_SHAPES.values()}),
    ids=lambda shape: "-".join(map(str, shape)),
)
def test_hopper_tile(shape, precision, library, one_hopper_tile, monkeypatch):
    def choose(problem, rows):
        tile = tiles.hopper_tile(problem, *shape)
        fits = tile.stages >= 3 and (tile.parts == 1 or problem.adds_skip) and problem.itemsize <= 2
        return tile if fits else tiles.fastest(problem, rows)

    monkeypatch.setattr(attention, "SLOTS", {})  # attention's own test has the kernel that does both
    shapes = [(1, 1), (1, 193), (3, 129)]
    assert_right_at(shapes, encoder(320, 5, layers=2), precision, library, choose=choose)


@pytest.mark.parametrize("shape", [(64, 32, 128), (64, 32, 128, 1, 2), (64, 32, 128, 2)], ids=str)
def test_tile_with_too_few_slots_leaves_its_skip_to_a_second_kernel(shape, library, one_hopper_tile):
    def choose(problem, rows):
        if not problem.adds_skip:
            return tiles.fastest(problem, rows)
        tile = tiles.hopper_tile(problem, *shape)
        assert not tile.finishes_alone(problem, tiles.slots_for(rows))
        return tile

    assert_right_at([(1, 192), (2, 128)], encoder(768, 12, layers=2), "fp16", library, choose=choose)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("heads", [2, 4, 8])
def test_attention_alone_and_with_its_projection(heads, precision, library, monkeypatch):
    monkeypatch.setattr(gemm, "BOUNDS", (128, 2048))  # only where the slots of statistics change
    shapes = [(1, 1), (2, 33), (1, 65), (1, 97), (1, 400), (7, 85), (13, 31), (3, 193), (6, 128)]
    assert_right_at(shapes, encoder(128, heads, layers=2, wider=1), precision, library)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_kernels_of_older_gpus(precision, library):
    features = 89 if precision == "fp8" else 80
    shapes = [(1, 1), (1, 63), (3, 129), (9, 129)]
    assert_right_at(shapes, encoder(320, 5, layers=2), precision, library, features=features)
