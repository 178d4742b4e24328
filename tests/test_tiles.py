"""The choice of a GEMM's tile, and the winners that override it."""

import json

import pytest

from pipeline import BertfuseError
from pipeline.plugins.architecture import Architecture
from pipeline.plugins.dtypes import FLOAT8, FLOAT16
from pipeline.plugins.kernels.configs import Epilogue
from pipeline.plugins.launches import tiles
from pipeline.plugins.launches.problem import Problem
from pipeline.stages.tuning import TimingCache


def problem_of(n, k, arch="sm_90", **epilogue):
    return Problem(n, k, 2, Epilogue(FLOAT16, **epilogue), Architecture.named(arch))


def test_timing_cache_chooses_tiles_without_a_gpu(tmp_path):
    problem, path = problem_of(768, 768, adds_skip=True), tmp_path / "timings.json"
    with pytest.raises(BertfuseError, match="add --tune"):
        TimingCache(path, tuning=False)
    timings = TimingCache(path, tuning=True)
    timings.winners[tiles.key_of(problem, 128)] = "128x256x64/1"
    timings.save()
    assert TimingCache(path, tuning=False).choose(problem, 128).n == 256
    assert TimingCache(path, tuning=False).choose(problem, 192) == tiles.fastest(problem, 192)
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
    tile = TimingCache(path, tuning=False).choose(problem_of(768, 768, **epilogue), rows)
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
