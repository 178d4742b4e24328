"""demoBERT's checkpoints, each written for real, give the same fused weights as the HuggingFace model."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

from pipeline import BertfuseError
from pipeline.artifact import tokenizer
from pipeline.passes.io.reading import read_model
from pipeline.passes.ir.model import constants
from pipeline.passes.quantised.trained import input_ranges
from pipeline.settings import Settings
from pipeline.stages.export import export
from pipeline.stages.fuse import fuse, fused_from
from tests import models

_WRITE_TENSORFLOW = """import sys, numpy, tensorflow.compat.v1 as tf
with tf.Graph().as_default(), tf.Session() as session:
    variables = [tf.Variable(values, name=name) for name, values in numpy.load(sys.argv[1]).items()]
    tf.train.AdamOptimizer().minimize(sum(map(tf.reduce_sum, variables)), tf.train.get_or_create_global_step())
    session.run(tf.global_variables_initializer())
    tf.train.Saver().save(session, sys.argv[2])"""


def exported_weights(source, folder, **settings):
    export(str(source), folder / "out.onnx", Settings(**settings))
    model, _ = fused_from(folder / "out.onnx", Settings(strict=True))
    assert tokenizer.load(model.metadata).encode("A b").ids == [2, 5, 6, 3]
    return {tensor.name: np.array(tensor.values) for tensor in constants(model.graph)}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = models.save(tmp_path_factory.mktemp("qa"), "bert", "ForQuestionAnswering")
    return folder, exported_weights(folder, folder)


@pytest.fixture
def state():
    return models.make("bert", "ForQuestionAnswering").state_dict()


@pytest.fixture
def folder(original, tmp_path):
    (folder := tmp_path / "checkpoint").mkdir()
    (folder / "bert_config.json").write_text(json.dumps({**models.SIZES, "hidden_act": "gelu", "type_vocab_size": 2}))
    shutil.copy(original[0] / "vocab.txt", folder)
    return folder


def nvidias_name(name):
    name = re.sub(r"LayerNorm\.weight", "LayerNorm.gamma", re.sub(r"LayerNorm\.bias", "LayerNorm.beta", name))
    return name.replace("intermediate.dense", "intermediate.dense_act")


def test_pytorch_state_dict_with_trained_ranges(original, state, folder, tmp_path):
    peaks = {
        "encoder.layer.0.attention.self.query._input_quantizer": 2.0,
        "encoder.layer.0.attention.self.key._input_quantizer": 3.0,
        "encoder.layer.0.attention.self.value._input_quantizer": 2.5,
        "encoder.layer.0.attention.self.value._weight_quantizer": 9.0,
        "encoder.layer.0.attention.self.matmul_q_input_quantizer": 9.0,
        "encoder.layer.0.attention.output.dense._input_quantizer": 4.0,
        "encoder.layer.0.attention.output.add_local_input_quantizer": 9.0,
        "encoder.layer.1.attention.self.query._input_quantizer": 9.0,  # K and V have none
        "encoder.layer.1.intermediate.dense._input_quantizer": 5.0,
        "encoder.layer.1.output.dense.input_quantizer": 6.0,
        "encoder.final_input_quantizer": 7.0,
    }
    state |= {f"bert.{name}._amax": torch.tensor(peak) for name, peak in peaks.items()}
    state["bert.pooler.dense_act.bias"] = torch.ones(64)
    torch.save({"model": {nvidias_name(name): tensor for name, tensor in state.items()}}, folder / "bert.pt")
    np.testing.assert_equal(exported_weights(folder, tmp_path), original[1])
    fuse(tmp_path / "out.onnx", tmp_path / "fused.onnx", Settings())
    assert input_ranges(read_model(tmp_path / "fused.onnx")) == {
        "l0_attention_self_qkv": (-3, 3),
        "l0_attention_output_dense": (-4, 4),
        "l1_intermediate_dense": (-5, 5),
        "l1_output_dense": (-6, 6),
        "cls_squad_output": (-7, 7),
    }


def test_checkpoint_flags_on_another_model_get_a_note(original, folder, tmp_path, capsys):
    exported_weights(original[0], tmp_path, config_dir=str(folder), vocab_file=str(folder / "vocab.txt"))
    assert "Ignoring --config-dir and --vocab-file, since" in capsys.readouterr().err


def test_onnx_file_as_named_weights(original, state, folder, tmp_path):
    tensors = [onnx.numpy_helper.from_array(tensor.numpy(), nvidias_name(name)) for name, tensor in state.items()]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "weights", [], [], tensors)), tmp_path / "weights.onnx")
    vocabulary = (folder / "vocab.txt").rename(tmp_path / "words.txt")
    found = exported_weights(tmp_path / "weights.onnx", tmp_path, config_dir=str(folder), vocab_file=str(vocabulary))
    np.testing.assert_equal(found, original[1])


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="TensorFlow is not installed")
def test_tensorflow_checkpoint_with_optimiser_slots(original, state, folder, tmp_path):
    variables = {
        "cls/squad/output_weights": state.pop("qa_outputs.weight"),
        "cls/squad/output_bias": state.pop("qa_outputs.bias"),
    }
    for name, tensor in state.items():
        name = (
            nvidias_name(name)
            .replace("dense_act", "dense")
            .replace("layer.", "layer_")
            .replace("_embeddings.weight", "_embeddings")
        )
        variables[name.replace(".weight", ".kernel").replace(".", "/")] = (
            tensor.T if name.endswith(".weight") else tensor
        )
    np.savez(tmp_path / "variables.npz", **variables)
    subprocess.run(
        [sys.executable, "-c", _WRITE_TENSORFLOW, tmp_path / "variables.npz", folder / "model.ckpt-8144"], check=True
    )
    np.testing.assert_equal(exported_weights(folder / "model.ckpt-8144", tmp_path), original[1])


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"bert.encoder.layer.1.attention.self.key.bias": None}, r"layer\.1\.attention\.self\.key\.bias is missing"),
        ({"bert.encoder.layer.2.output.dense.bias": torch.ones(64)}, r"layer\.2\.output\.dense\.bias is extra"),
        ({"qa_outputs.weight": torch.ones(64, 2)}, r"qa_outputs\.weight has shape \[64, 2\], not \[2, 64\]"),
        ({"bert.encoder.final_input_quantizer._amax": torch.tensor(torch.nan)}, r"quantizer\._amax is nan"),
    ],
)
def test_wrong_tensor_is_named(state, folder, tmp_path, changes, said):
    torch.save({name: tensor for name, tensor in (state | changes).items() if tensor is not None}, folder / "bert.pt")
    with pytest.raises(BertfuseError, match=said):
        export(str(folder / "bert.pt"), tmp_path / "out.onnx", Settings())
