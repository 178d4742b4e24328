"""ONNX files in and out: external data, damage, and outputs that are whole or absent."""

import errno

import numpy as np
import onnx
import pytest

from pipeline import BertfuseError
from pipeline.artifact.saving import save_model
from pipeline.passes.io import cpu, writing
from pipeline.passes.io.reading import read_model
from pipeline.settings import Settings
from pipeline.stages.fuse import fuse
from tests.graphs import encoder, feeds_for, reference


@pytest.fixture
def external(bert_onnx, tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "model.onnx"
    onnx.save(onnx.load(bert_onnx), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def initializers(path):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def test_external_data_is_read_from_another_working_directory(external, bert_onnx, tmp_path):
    fuse(external, tmp_path / "a.onnx", Settings())
    fuse(bert_onnx, tmp_path / "b.onnx", Settings())
    np.testing.assert_equal(initializers(tmp_path / "a.onnx"), initializers(tmp_path / "b.onnx"))


def test_missing_or_short_data_file_is_named(external):
    data = external.with_name("weights.bin")
    data.write_bytes(data.read_bytes()[:5000])
    with pytest.raises(BertfuseError, match=r"weights\.bin is cut short"):
        read_model(external)
    data.unlink()
    with pytest.raises(BertfuseError, match=r"weights\.bin, which is missing"):
        read_model(external)


@pytest.mark.parametrize("route", ["../weights.bin", "absolute", "link.bin"])
def test_external_data_stays_inside_the_folder(external, route):
    outside = external.with_name("weights.bin").rename(external.parent.parent / "weights.bin")
    external.with_name("link.bin").symlink_to(outside)
    model = onnx.load(external, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = str(outside) if route == "absolute" else route
    external.write_bytes(model.SerializeToString())
    with pytest.raises(BertfuseError, match="outside the model's folder"):
        read_model(external)


@pytest.mark.parametrize(
    "content", [b"", b"hello\n", b'{"a": 1}', b"PK\x03\x04" + bytes(60), bytes(1 << 20), "half"], ids=range(6)
)
def test_other_files_are_refused(content, bert_onnx, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(bert_onnx.read_bytes()[:200_000] if content == "half" else content)
    with pytest.raises(BertfuseError, match="not a usable ONNX model"):
        read_model(path)


def test_model_past_the_protobuf_limit_gets_one_data_file(tmp_path, monkeypatch):
    model, feeds = encoder(), feeds_for(["110"])
    wanted = reference(model, feeds)
    monkeypatch.setattr(writing, "MAX_FILE_BYTES", 1000)
    for _ in range(2):
        save_model(model, tmp_path / "big.onnx")
    assert len(list(tmp_path.glob("big.onnx.*.data"))) == 1
    onnx.checker.check_model(tmp_path / "big.onnx")
    np.testing.assert_equal(cpu.run_checked(cpu.open_session(tmp_path / "big.onnx"), feeds), wanted)
    np.testing.assert_equal(reference(read_model(tmp_path / "big.onnx"), feeds), wanted)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_failed_write_keeps_the_earlier_output(bert_onnx, tmp_path, monkeypatch, failure):
    def fail(values):
        raise failure

    fuse(bert_onnx, tmp_path / "fused.onnx", Settings())
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(writing, "_dense", fail)
    for output in (tmp_path / "fused.onnx", tmp_path / "new" / "folder" / "fused.onnx"):
        with pytest.raises((BertfuseError, KeyboardInterrupt)):
            fuse(bert_onnx, output, Settings())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_output_never_replaces_the_input_or_another_kind_of_file(external, tmp_path):
    fuse(external, tmp_path / "fused.onnx", Settings())
    for source, output in [
        (external, external),
        (external, external.with_name("weights.bin")),
        (tmp_path / "fused.onnx", external),
    ]:
        before = output.read_bytes()
        with pytest.raises(BertfuseError, match="choose another output"):
            fuse(source, output, Settings())
        assert output.read_bytes() == before
