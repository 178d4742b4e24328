"""Every kernel variant on a GPU, at the edges of its tiles. scripts/sanitize runs these under compute-sanitizer.

Buffers start as NaN, and each batch of several rows has one of garbage ids.
"""

import numpy as np
import pytest

from pipeline.backends import direct
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.launches import attention, gemm, sm90_gemm, tiles
from pipeline.plugins.launches.attaching import attach_kernels
from pipeline.plugins.launches.problem import slots_for
from pipeline.plugins.launches.tiles import TileShape
from pipeline.plugins.plan import Expr
from pipeline.runtime import cuda
from pipeline.runtime.executor import Executor
from tests.graphs import assert_close, encoder, feeds_for, lowered_for, on_gpu, open_library, ragged, reference
from tests.stepwise import Stepwise

pytestmark = pytest.mark.gpu
# FP8 is held against the quantised reference, node by node. The others against the whole model in FP32.
TOLERANCES = {"fp16": 6e-3, "bf16": 5e-2, "fp8": 6e-3, "int8": 0.08}
EXAMPLES = feeds_for(ragged(*[1, 2, 3, 10, 100] * 12, 250))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return open_library(tmp_path_factory.mktemp("library"))


@pytest.fixture(autouse=True)
def small_gpu(monkeypatch):
    """Small shapes then give each block many tiles, and reach the variants for a full GPU."""
    monkeypatch.setattr(sm90_gemm, "PROCESSORS", Expr.of(4))
    monkeypatch.setattr(attention, "PROCESSORS", Expr.of(8))
    monkeypatch.setattr(attention, "_FEWEST_MERGED_TILES", 0)


@pytest.fixture
def one_sm90_tile(monkeypatch):
    if cuda.device_at(0).arch != "sm_90":
        pytest.skip("these kernels are for sm_90")
    monkeypatch.setattr(gemm, "BOUNDS", ())


def id_of(shape):
    return "-".join(str(int(each)) for each in shape)


def traced_in_fp8(model, library, largest, features=None, choose=lambda *_: None):
    """The check of each node, and an executor that gives every node's result."""
    device, stepwise = cuda.device_at(0), Stepwise(lowered_for(model, "fp8", EXAMPLES))
    here, graph = Architecture.named(device.arch), stepwise.traced.graph
    attach_kernels(graph, Architecture(here.capability, features or here.features), *largest, choose=choose)
    with device:
        stages = direct.stages_of(stepwise.traced, library, device)
        return stepwise, Executor(stages, [tensor.name for tensor in graph.outputs], device)


def assert_right_at(shapes, model, precision, library, **options):
    largest = list(map(max, zip(*shapes, strict=True)))
    executor, random = on_gpu(model, library, *largest, precision, feeds=EXAMPLES, **options), np.random.default_rng(0)
    if precision == "fp8":
        stepwise, tracer = traced_in_fp8(model, library, largest, **options)
    for batch, sequence in shapes:
        mask = random.random((5, sequence)) < np.array([[1], [0.9], [1], [0.2], [0.7]])
        mask[:, 0] = True
        distinct, rows = feeds_for(mask), np.arange(batch) % 5
        feeds, good = {name: array[rows] for name, array in distinct.items()}, np.arange(batch) != 1
        feeds["input_ids"][~good] = random.integers(-(2**63), 2**63, sequence)
        found = executor.run_arrays(feeds)
        assert np.isnan(found["pooled"][~good]).all()
        if precision == "fp8":
            results = tracer.run_arrays(feeds)
            errors = stepwise.errors(feeds, results, good)
            assert max(errors.values()) <= TOLERANCES[precision], errors
            for name in found:
                assert_close(found[name][good], results[name][good], mask[rows][good], 0)
        else:
            for name, wanted in reference(model, distinct).items():
                assert_close(found[name][good], wanted[rows][good], mask[rows][good], TOLERANCES[precision])


@pytest.mark.parametrize("precision", ["fp16", "fp8", "int8"])
@pytest.mark.parametrize("shape", tiles.SM90_SHAPES, ids=id_of)
def test_sm90_tile(shape, precision, library, one_sm90_tile, monkeypatch):
    def choose(problem, rows):
        tile = tiles.sm90_tile(problem, shape)
        fits = tile.stages >= 3 and (tile.split_k == 1 or problem.epilogue.adds_skip) and problem.itemsize <= 2
        return tile if fits else tiles.fastest(problem, rows)

    monkeypatch.setattr(attention, "SLOTS", {})  # attention's own test has the kernel that does both
    shapes = [(1, 1), (1, 193), (3, 129)]
    assert_right_at(shapes, encoder(320, 5, layers=2), precision, library, choose=choose)


@pytest.mark.parametrize(
    "shape", [TileShape(64, 32, 128), TileShape(64, 32, 128, cluster_m=2), TileShape(64, 32, 128, split_k=2)], ids=id_of
)
def test_tile_with_too_few_slots_leaves_its_skip_to_a_second_kernel(shape, library, one_sm90_tile):
    def choose(problem, rows):
        if not problem.epilogue.adds_skip:
            return tiles.fastest(problem, rows)
        tile = tiles.sm90_tile(problem, shape)
        assert not problem.takes_one_kernel(tile, slots_for(rows))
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
