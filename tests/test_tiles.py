"""The choice of a GEMM's tile, and the winners that override it."""

import json
from dataclasses import replace

import pytest

from pipeline import BertfuseError
from pipeline.passes import lowering
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.codegen.compiler import job_of
from pipeline.plugins.dtypes import FLOAT8, FLOAT16
from pipeline.plugins.kernels.configs import Epilogue
from pipeline.plugins.launches import gemm, plan_of, portable_tiles, tiles
from pipeline.plugins.launches.attaching import plans_of
from pipeline.plugins.launches.problem import Problem
from pipeline.stages.tuning import TimingCache
from tests.graphs import Builder


def problem_of(n, k, arch="sm_90", **epilogue):
    return Problem(n, k, 2, Epilogue(FLOAT16, **epilogue), Architecture.named(arch))


def test_timing_cache_chooses_tiles_without_a_gpu(tmp_path):
    problem, path = problem_of(768, 768, adds_skip=True), tmp_path / "timings.json"
    with pytest.raises(BertfuseError, match="add --tune"):
        TimingCache(path, tuning=False)
    timings = TimingCache(path, tuning=True)
    timings.winners[tiles.key_of(problem, 128)] = "128x256x64/1"
    timings.save()
    assert TimingCache(path, tuning=False).winner(problem, 128).n == 256
    assert TimingCache(path, tuning=False).winner(problem, 192) is None
    path.write_text("someone else's file")
    with pytest.raises(BertfuseError, match="not a bertfuse timing cache"):
        TimingCache(path, tuning=True)


@pytest.mark.parametrize(
    ("key", "label", "epilogue", "rows", "shape"),
    [
        ("sm_90 256x768x768 none+skip", "64x64x128/2", {"adds_skip": True}, 256, (64, 64, 2, 1, False)),
        ("sm_90 512x768x768 none", "128x96x64/1 paired", {}, 512, (128, 96, 1, 2, False)),
        ("sm_90 512x768x768 gelu", "128x160x64/1 paired in turns", {"activation": "gelu"}, 512, (128, 160, 1, 2, True)),
    ],
)
def test_entries_as_format_1_spells_them(key, label, epilogue, rows, shape, tmp_path):
    (path := tmp_path / "timings.json").write_text(json.dumps({"format": 1, "winners": {key: label}}))
    tile = TimingCache(path, tuning=False).winner(problem_of(768, 768, **epilogue), rows)
    assert (tile.m, tile.n, tile.split_k, tile.cluster_m, tile.ping_pong) == shape


@pytest.mark.parametrize("label", ["64x48x128/1", "64x64x128/2", "fastest"])
def test_entry_that_names_no_sensible_tile_is_ignored(label):
    assert tiles.winner_among({"sm_90 64x768x768 none": label}, problem_of(768, 768), 64) is None


@pytest.mark.parametrize(("key", "label"), tiles.WINNERS.items())
def test_shipped_winners_are_chosen_in_16_bits_only(key, label):
    rows, n, k = map(int, key.split()[1].split("x"))
    problem = problem_of(n, k, adds_skip=n <= k)
    assert {tiles.label_of(tiles.fastest(problem, count)) for count in (rows - 63, rows)} == {label}
    assert tiles.winner_among(tiles.WINNERS, problem_of(n, k, adds_skip=True, copy_type=FLOAT8), rows) is None


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_87", "sm_89", "sm_100", "sm_103", "sm_120", "sm_121"])
def test_every_architecture_has_candidates_that_a_timing_cache_can_name(arch):
    problem = problem_of(768, 3072, arch, adds_skip=True)
    elsewhere = replace(problem, target=replace(problem.target, counted_processors=142))
    for rows in (64, 16384):
        candidates = tiles.ranked(elsewhere, rows)
        assert {(tile.m, tile.n, tile.k) for tile in candidates} == set(portable_tiles.SHAPES)
        assert any(tile.split_k > 1 for tile in candidates) == (rows == 64)
        for tile in candidates:  # tuned on one GPU, and read where there is none
            assert tiles.winner_among({tiles.key_of(elsewhere, rows): tiles.label_of(tile)}, problem, rows) == tile


def test_default_tile_follows_the_multiprocessors_and_shared_memory():
    l4, a100 = (problem_of(3072, 768, arch, activation="gelu") for arch in ("sm_89", "sm_80"))
    l40s = replace(l4, target=replace(l4.target, counted_processors=142))
    assert l4.blocks(tiles.fastest(l4, 64), 64) <= 58 < l40s.blocks(tiles.fastest(l40s, 64), 64) <= 142
    for problem in (l4, l40s, a100):
        assert min((tile := tiles.fastest(problem, 16384)).m, tile.n) >= 128
    assert tiles.fastest(l4, 16384).stages < tiles.fastest(a100, 16384).stages


def test_entries_for_one_kernel_never_choose_a_tile_of_the_other():
    own = problem_of(768, 768)
    portable, key = replace(own, target=Architecture(90, 89)), "sm_90 512x768x768 none"
    for label, problem, other in (("128x128x64/1", own, portable), ("128x128x64/1 portable", portable, own)):
        assert tiles.winner_among({key: label}, problem, 512).sm90 == (problem is own)
        assert tiles.winner_among({key: label}, other, 512) is None


@pytest.fixture(scope="module")
def nodes():
    b = Builder()
    x, mask = b.embedding(384), b.input("attention_mask")
    for _ in range(4):
        x = b.layer(x, 2, mask)  # heads too wide to run inside their projection
    return lowering.lower(b.model(hidden=x), FLOAT16).model.graph.nodes


def gemms_at(rows, plans):
    """The problem and tile of each GEMM that runs."""
    launches = [each for plan in plans for each in plan.launches if each.kernel == "sm90.gemm.gemm"]
    for record in (each.arguments["GEMM"] for each in launches if each.when.evaluate([(rows // 64, 64)], 132)):
        kind = {"adds_skip": record.epilogue.adds_skip, "activation": record.epilogue.activation}
        yield problem_of(record.n, record.k, **kind), record.tile


def test_an_engine_has_far_fewer_kernels_than_fastest_tiles_and_loses_little(nodes):
    target = Architecture.named("sm_90")
    every, few = [plan_of(node, target, 128, 64) for node in nodes], plans_of(nodes, target, 128, 64)
    counts = [len({job_of(each, target) for plan in plans for each in plan.launches}) for plans in (every, few)]
    assert counts[1] < 0.7 * counts[0]
    for rows in (rows for rows in gemm.BOUNDS if rows <= 8192):
        times = [[tiles.microseconds(*each, rows) for each in gemms_at(rows, plans)] for plans in (every, few)]
        assert len(times[0]) == len(times[1]) == 16
        assert sum(times[1]) <= sum(times[0]) * (1.005 if rows in (128, 384, 512, 4096) else 1.02)


def test_winners_keep_their_kernels_even_where_the_model_finds_them_slow(nodes):
    def slowest(problem, rows):
        return tiles.ranked(problem, rows)[-1] if rows == 448 else None

    plans = plans_of(nodes, Architecture.named("sm_90"), 16, 64, slowest)
    found = [(tiles.label_of(tile), tiles.label_of(slowest(problem, 448))) for problem, tile in gemms_at(448, plans)]
    assert len(found) == 16
    assert [label for label, wanted in found if label != wanted] == []
    assert "64x32x128/4" in {tiles.label_of(tile) for _, tile in gemms_at(64, plans)}  # a shipped winner
