"""What users stored with a release opens in every later one. Never regenerate an archive: add one for a new format.

Each holds a one-layer classifier with random weights: its export, fused file, 8-bit engine and calibration cache.
"""

import json
import platform
import shutil
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.artifact.inspection import inspect
from pipeline.artifact.manifest import Manifest
from pipeline.runtime import cuda
from pipeline.stages.validate import validate


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").glob("*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path, filter="data")
    return tmp_path


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored plugin library is for x86-64")
def test_engine_folder_validates_and_answers(stored):
    validate(stored / "engine", None, None)
    with pipeline.TextModel(stored / "engine") as engine, pipeline.TextModel(stored / "model.onnx") as export:
        assert engine.run(["one"])[0]["scores"] == pytest.approx(export.run(["one"])[0]["scores"], abs=0.01)


@pytest.mark.parametrize("name", ["fused.onnx", "model.onnx"])
def test_model_builds_with_its_calibration_cache(stored, name):
    settings = {
        "precision": Manifest.load(stored / "engine").precision,
        "calib_path": str(stored / "calibration.json"),
        "backend": "direct",
    }
    folder = pipeline.compile(stored / name, stored / "new", batch_size=2, **settings)
    assert inspect(folder)["plugin_nodes"] == inspect(stored / "engine")["plugin_nodes"]


@pytest.mark.parametrize(("version", "name"), [(2, "rotary"), (2, "terms"), (3, "rarer")])
def test_fused_file_of_todays_parts_equals_its_export(version, name, tmp_path):
    archive = Path(__file__).with_name("stored") / f"fused/format-{version}.tar.xz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    ids = np.arange(40).reshape(2, 20) * (np.arange(20) < [[20], [13]])
    inputs = {"input_ids": ids, "attention_mask": np.sign(ids)}
    with (
        pipeline.Session(tmp_path / name / "fused.onnx") as fused,
        pipeline.Session(tmp_path / name / "model.onnx") as export,
    ):
        np.testing.assert_allclose(*(list(each.run(inputs).values()) for each in (fused, export)), atol=1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored plugin library is for x86-64")
def test_engine_folder_takes_gpu_tensors_of_an_odd_length(stored, torch):
    if Manifest.load(stored / "engine").arch != cuda.device_at(0).arch:
        pytest.skip("the stored engines are for another GPU")
    with pipeline.Session(stored / "engine") as session:
        arrays = dict.fromkeys(session.input_names, np.ones((2, 5), np.int64))
        found = session.run({name: torch.from_numpy(array).cuda() for name, array in arrays.items()})
        np.testing.assert_equal(found["logits"].cpu().numpy(), session.run(arrays)["logits"])


@pytest.mark.filterwarnings("ignore:.*were cut at")
@pytest.mark.parametrize("name", ["fused.onnx", "model.onnx"])
def test_files_answer_as_their_release_did(stored, name):
    with pipeline.TextModel(stored / name) as model:
        found = [answer["score"] for answer in model.run(["one", ("why", "two"), "ab 12 " * 99])]
    assert found == pytest.approx([0.63856, 0.618793, 0.652847], abs=1e-5)


@pytest.mark.filterwarnings("ignore:.*were cut at")
@pytest.mark.parametrize("archive", sorted(Path(__file__).parent.glob("stored/text/*.tar.xz")), ids=lambda p: p.name)
def test_text_record_answers_as_sentence_transformers_did(archive, tmp_path):
    """A ColBERT export and another exporter's encoder, both fused, with the library's answers by prompt name."""
    shutil.unpack_archive(archive, tmp_path, filter="data")
    saved = json.loads((tmp_path / "answers.json").read_text())
    for file, by_name in saved["answers"].items():
        with pipeline.TextModel(tmp_path / file) as model:
            for name, answers in by_name.items():
                for found, wanted in zip(model.run(saved["texts"], prompt_name=name or None), answers, strict=True):
                    np.testing.assert_allclose(*found.values(), wanted, atol=1e-4)


def engine_with_manifest(version, folder):
    if platform.machine() != "x86_64":
        pytest.skip("the stored plugin library is for x86-64")
    archive = Path(__file__).with_name("stored") / f"engine/manifest-{version}.tar.xz"
    shutil.unpack_archive(archive, folder, filter="data")
    return folder / "engine"


@pytest.fixture
def windowed(tmp_path):
    """A model with a window that pools its first token, with its export."""
    return engine_with_manifest(3, tmp_path)


@pytest.fixture
def by_last_word(tmp_path):
    """A causal model with a window that pools its last id that is not 0, with its export."""
    return engine_with_manifest(4, tmp_path)


def test_engine_that_needs_a_real_token_near_its_last_word_validates(by_last_word):
    assert list(Manifest.load(by_last_word).signature.last_word) == [0, 3, 0]
    validate(by_last_word, None, None)


@pytest.mark.gpu
def test_row_whose_last_word_sees_only_padding_is_refused_in_arrays_and_nan_in_gpu_tensors(by_last_word, torch):
    if Manifest.load(by_last_word).arch != cuda.device_at(0).arch:
        pytest.skip("the stored engine is for another GPU")
    arrays = {"input_ids": np.ones((2, 16), np.int64), "attention_mask": (np.arange(16) < [[12], [13]]) * 1}
    with pipeline.Session(by_last_word) as session, pipeline.Session(by_last_word.with_name("model.onnx")) as export:
        with pytest.raises(pipeline.BertfuseError, match="pad with the id 0"):
            session.run(arrays)
        (found,) = session.run({name: torch.from_numpy(array).cuda() for name, array in arrays.items()}).values()
        assert found[0].isnan().all()
        np.testing.assert_allclose(found[1].cpu().numpy(), next(iter(export.run(arrays).values()))[1], atol=0.02)


def test_engine_that_needs_a_real_token_near_its_first_validates(windowed):
    assert list(Manifest.load(windowed).signature.real_within) == [4, 0]
    validate(windowed, None, None)


@pytest.mark.gpu
def test_row_whose_first_token_sees_only_padding_is_refused_in_gpu_tensors_too(windowed, torch):
    if Manifest.load(windowed).arch != cuda.device_at(0).arch:
        pytest.skip("the stored engine is for another GPU")
    mask = (torch.arange(16, device="cuda") >= 4).long()[None]
    with pipeline.Session(windowed) as session, pytest.raises(pipeline.BertfuseError, match="pad on the right"):
        session.run({"input_ids": mask, "attention_mask": mask})
