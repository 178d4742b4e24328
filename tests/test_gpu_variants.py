"""Every kernel variant on a GPU, at the edges of its tiles. scripts/sanitize runs these under compute-sanitizer.

Buffers start as NaN, and each batch of several rows has one of garbage ids.
"""

import numpy as np
import pytest

from pipeline.backends import direct
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.launches import attention, gemm, portable_tiles, sm90_attention, sm90_gemm, tiles
from pipeline.plugins.launches.attaching import attach_kernels
from pipeline.plugins.launches.problem import slots_for
from pipeline.plugins.launches.tiles import TileShape
from pipeline.plugins.plan import Expr
from pipeline.runtime import cuda
from pipeline.runtime.executor import Executor
from pipeline.stages import tuning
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
    monkeypatch.setattr(sm90_attention, "PROCESSORS", Expr.of(8))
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


@pytest.mark.parametrize(("features", "precision"), [(80, "fp16"), (89, "fp8"), (100, "fp16")])
@pytest.mark.parametrize("shape", portable_tiles.SHAPES, ids=id_of)
def test_portable_tile(shape, features, precision, library, monkeypatch):
    """Where the tile can be split, it is. Before sm_100, that one's tiles and TMA run on this GPU's tensor cores."""
    here = Architecture.named(cuda.device_at(0).arch)
    if Architecture(features, features).shared_bytes > here.shared_bytes or (precision == "fp8" and not here.has_fp8):
        pytest.skip(f"this GPU cannot stand in for sm_{features}")

    def choose(problem, rows):
        candidates = portable_tiles.candidates(problem, rows)
        return next((t for t in candidates[::-1] if (t.m, t.n, t.k * problem.itemsize // 2) == shape), None)

    monkeypatch.setattr(gemm, "BOUNDS", ())
    monkeypatch.setattr(gemm, "PROCESSORS", Expr.of(4))
    shapes = [(1, 1), (1, 193), (3, 129)]
    assert_right_at(shapes, encoder(320, 5), precision, library, features=features, choose=choose)


def test_tuner_times_the_tiles_of_an_older_gpu_and_its_winners_run(library, tmp_path, monkeypatch):
    monkeypatch.setattr(gemm, "BOUNDS", (128,))
    model, path, chosen = encoder(256, 4), tmp_path / "timings.json", {}
    target = Architecture(Architecture.named(cuda.device_at(0).arch).capability, 86)
    graph = lowered_for(model, "fp16").graph
    tuning.tune(tuning.TimingCache(path, tuning=True), graph, target, (4, 128), library, lambda *_: None)
    stored = tuning.TimingCache(path, tuning=False)
    assert len(stored.winners) == 4 * 2  # a layer's GEMMs, in two ranges
    assert all(label.endswith(" portable") for label in stored.winners.values())

    def choose(problem, rows):
        chosen[tiles.key_of(problem, rows)] = tile = stored.winner(problem, rows)
        return tile

    assert_right_at([(1, 128), (4, 100)], model, "fp16", library, features=86, choose=choose)
    assert {key: tiles.label_of(tile) for key, tile in chosen.items() if tile} == stored.winners
