"""Calibration, its cache, and the accuracy guard."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from pipeline import BertfuseError
from pipeline.build import build
from pipeline.calibration import Guard, measure_peaks
from pipeline.inspection import inspect
from pipeline.passes import lowering
from pipeline.settings import Settings
from pipeline.validate import validate
from tests import spellings
from tests.graphs import encoder, feeds_for

SENTENCES = Path(__file__).parent.parent / "pipeline/validation/sentences.txt"


def build_fp8(source, output, **settings):
    build(
        source,
        output,
        Settings(**{"precision": "fp8", "backend": "direct", "batch_size": (1,), "sequence_length": (40,), **settings}),
    )


def test_cache_serves_another_profile_and_no_other_model(bert_onnx, tmp_path, capsys):
    cache = str(tmp_path / "calibration.json")
    build_fp8(bert_onnx, tmp_path / "first", calib=str(SENTENCES), calib_path=cache)
    assert "FP8: 8 of 8 GEMMs" in capsys.readouterr().err
    assert "ferry" not in Path(cache).read_text()
    assert min(verdict.least_cosine for verdict in validate(tmp_path / "first").verdicts) > 0.99
    build_fp8(bert_onnx, tmp_path / "second", calib_path=cache, sequence_length=(20,))
    assert inspect(tmp_path / "second")["architecture"].items() >= {"hidden_size": 64, "intermediate_size": 128}.items()
    with pytest.raises(BertfuseError, match="more than --accuracy-budget"):
        build_fp8(bert_onnx, tmp_path / "third", calib_path=cache, accuracy_budget=1e-7)
    with pytest.raises(BertfuseError, match="belongs to another model"):
        build_fp8(spellings.export(tmp_path / "other.onnx"), tmp_path / "third", calib_path=cache)


def test_guard_keeps_gemms_in_fp16_until_the_budget_is_met(bert_onnx, tmp_path, capsys):
    ids = np.random.default_rng(0).integers(0, 200, (16, 30))
    np.savez(tmp_path / "inputs.npz", input_ids=ids, attention_mask=ids > 30, token_type_ids=ids % 2)
    options = {"calib": str(tmp_path / "inputs.npz"), "calib_path": str(tmp_path / "cache.json")}
    build_fp8(bert_onnx, tmp_path / "engine", accuracy_budget=1, **options)
    budget = json.loads((tmp_path / "cache.json").read_text())["loss"] / 2
    build_fp8(bert_onnx, tmp_path / "engine", accuracy_budget=budget, **options)
    result = json.loads((tmp_path / "cache.json").read_text())
    assert result["loss"] <= budget
    assert 0 < len(result["in_fp16"]) < 8
    assert re.search(f"Kept in FP16.*{result['in_fp16'][0]}", capsys.readouterr().err)
    with pytest.raises(BertfuseError, match="cannot meet --accuracy-budget"):
        build_fp8(bert_onnx, tmp_path / "failed", accuracy_budget=1e-12, **options)
    assert not (tmp_path / "failed").exists()


def test_guard_ranks_a_damaged_gemm_first():
    model, examples = lowering.restructure(encoder(layers=2)).model, [feeds_for(np.ones((1, 20)))]
    peaks = measure_peaks(model, examples)
    damaged = list(peaks)[5]
    peaks[damaged] /= 50
    assert Guard(model, peaks, examples).ranking(lambda *_: None)[0] == damaged


@pytest.mark.parametrize(
    ("settings", "said"), [({}, "give --calib FILE"), ({"arch": "sm_86"}, r"sm_89 \(Ada\) or newer")]
)
def test_fp8_says_what_it_needs(bert_onnx, tmp_path, settings, said):
    with pytest.raises(BertfuseError, match=said):
        build_fp8(bert_onnx, tmp_path / "engine", **settings)
