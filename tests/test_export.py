"""HuggingFace models through export and fuse."""

import json

import numpy as np
import pytest

from pipeline import BertfuseError, Session
from pipeline.artifact.inspection import inspect
from pipeline.settings import Settings
from pipeline.stages.export import export
from pipeline.stages.fuse import fuse
from pipeline.stages.validate import validate
from tests import models


def exported_and_fused(folder, tmp_path, **settings):
    export(str(folder), tmp_path / "model.onnx", Settings(**settings))
    fuse(tmp_path / "model.onnx", tmp_path / "fused.onnx", Settings(strict=True))
    validate(tmp_path / "fused.onnx")
    description = inspect(tmp_path / "fused.onnx")
    assert not description["standard_nodes"]
    return description


@pytest.mark.parametrize(
    ("model_type", "head", "sizes", "outputs", "weight"),
    [
        ("bert", "ForQuestionAnswering", {}, ["start_logits", "end_logits"], "cls_squad_output_weights"),
        ("roberta", "ForSequenceClassification", {}, ["logits"], "l1_output_dense_kernel"),
        ("distilbert", "ForTokenClassification", {"hidden_dim": 96}, ["logits"], "l1_attention_self_qkv_bias"),
        ("electra", "", {"embedding_size": 32}, ["last_hidden_state"], "bert_embeddings_project_kernel"),
        ("mpnet", "", {}, ["last_hidden_state", "pooler_output"], "l0_attention_self_relative_bias"),
    ],
)
def test_families_and_tasks(model_type, head, sizes, outputs, weight, tmp_path):
    description = exported_and_fused(models.save(tmp_path / "hf", model_type, head, **sizes), tmp_path)
    assert description["outputs"] == outputs
    assert description["architecture"]["layers"] == 2
    assert weight in description["weights"]


def test_albert_stores_its_shared_layer_once(tmp_path):
    description = exported_and_fused(models.save(tmp_path / "hf", "albert", embedding_size=32), tmp_path)
    assert description["plugin_nodes"]["QKVToContext"] == 2
    assert "l0_output_layernorm_gamma" in description["weights"]
    assert not [name for name in description["weights"] if name.startswith("l1_")]


@pytest.mark.parametrize("mode", ["mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
def test_sentence_model_equals_encode(mode, bert_folder, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    stages = [
        modules.Transformer(str(bert_folder)),
        modules.Pooling(64, mode),
        modules.Dense(64, 48),
        modules.Normalize(),
    ]
    (model := SentenceTransformer(modules=stages, device="cpu")).save(str(tmp_path / "hf"))
    exported_and_fused(tmp_path / "hf", tmp_path)
    texts = ["a short one", "and a rather longer sentence, too"]
    found = Session(tmp_path / "fused.onnx").run(model.tokenizer(texts, padding=True, return_tensors="np"))
    np.testing.assert_allclose(found["sentence_embedding"], model.encode(texts), atol=1e-5)


def test_head_without_weights_is_refused(bert_folder, tmp_path):
    with pytest.raises(BertfuseError, match=r"no weights for qa_outputs\.bias"):
        export(str(bert_folder), tmp_path / "model.onnx", Settings(task="question-answering"))


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "t5"}, "a decoder that reads"),
        ({"model_type": "bert", "is_decoder": True}, "as a decoder"),
        ({"model_type": "qwen3_moe"}, "mixture of experts"),
        ({"model_type": "mamba"}, "no attention|layers of the kind"),
        ({"model_type": "vit"}, "not a model of text"),
    ],
)
def test_other_kind_of_model_is_refused(config, reason, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(BertfuseError, match=reason):
        export(str(tmp_path), tmp_path / "model.onnx", Settings())


def test_no_code_of_the_model_runs(bert_folder, tmp_path):
    import torch

    marker = tmp_path / "ran"
    (tmp_path / "custom.py").write_text(f"open({str(marker)!r}, 'w')")
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}})
    )
    with pytest.raises(BertfuseError, match="its own Python code"):
        export(str(tmp_path), tmp_path / "model.onnx", Settings())

    class Payload:
        def __reduce__(self):
            return open, (str(marker), "w")

    (tmp_path / "config.json").write_bytes((bert_folder / "config.json").read_bytes())
    torch.save(Payload(), tmp_path / "pytorch_model.bin")
    with pytest.raises(BertfuseError, match="cannot load the weights"):
        export(str(tmp_path), tmp_path / "model.onnx", Settings())
    assert not marker.exists()
