"""Whatever was saved, the answers are those of the model's own library, or the model is refused by name."""

import json
import random
import shutil

import numpy as np
import onnx
import pytest
import sentence_transformers as st
import torch
import transformers
from sentence_transformers.multi_vector_encoder.modules import HierarchicalTokenPooling

from pipeline import BertfuseError, Session, TextModel
from pipeline.artifact.loading import Artifact
from pipeline.deploy.triton_repository import package
from pipeline.passes.io.reading import read_model
from pipeline.plugins import ops
from pipeline.settings import Settings
from pipeline.stages import export as export_stage
from pipeline.stages.build import build
from pipeline.stages.fuse import fuse
from tests import models, saved

pytestmark = pytest.mark.filterwarnings("ignore:.*were cut at")
_SAME_GRAPH = {saved.cross_encoder: saved.classifier}
_EXPORTED = [
    saved.prompt_left_out,
    saved.two_towers,
    saved.splade,
    saved.inference_free_splade,
    saved.autoencoder,
    saved.colbert,
    saved.reranker_of_modules,
    saved.classifier,
    saved.cross_encoder,
    saved.tagger,
]
_FULLY_FUSED = (saved.splade, saved.colbert, saved.classifier, saved.tagger)
_DRAWS = 4


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Traces each graph once. The export still checks it against the model that it loaded."""
    traces, trace = {}, export_stage._trace

    def export(folder, graph=None, **settings):
        def traced(*arguments):
            if key not in traces:
                traces[key] = trace(*arguments)
            return traces[key].copy()

        key = _SAME_GRAPH.get(graph, graph or folder)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(export_stage, "_trace", traced)
            export_stage.export(
                str(folder), path := tmp_path_factory.mktemp("export") / "model.onnx", Settings(**settings)
            )
        return path

    return export


def drawn(make, seed, tmp_path, **options):
    folder = tmp_path / f"saved{seed}"
    model = make(tmp_path / f"encoder{seed}", random.Random(f"{make.__name__} {seed}"), **options)
    return folder, saved.save_and_load(model, folder)


def as_foreign(export, folder):
    """The graph alone, where sentence-transformers and optimum leave theirs."""
    del (model := onnx.load(export)).metadata_props[:]
    (folder / "onnx").mkdir()
    onnx.save(model, folder / "onnx/model.onnx")
    return folder / "onnx/model.onnx"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("make", _EXPORTED, ids=lambda make: make.__name__)
def test_random_settings_through_export(make, export, tmp_path):
    for seed in range(_DRAWS):
        folder, library = drawn(make, seed, tmp_path)
        path = export(folder, make)
        if seed == 0:
            fuse(path, path := tmp_path / "fused.onnx", Settings())
            assert make not in _FULLY_FUSED or all(map(ops.is_plugin, read_model(path).graph.nodes))
        with TextModel(path) as ours:
            saved.compare(ours, library)


@pytest.mark.parametrize(
    ("make", "draws"),
    [(saved.any_modules, 10), (saved.colbert, 4), (saved.reranker_of_modules, 2)],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_random_modules_beside_another_exporters_encoder(make, draws, bert_onnx, tmp_path):
    for seed in range(draws):
        folder, library = drawn(make, seed, tmp_path, layers=2)
        path = as_foreign(bert_onnx, folder)
        if seed == 0:
            fuse(path, path := tmp_path / "fused.onnx", Settings())
            shutil.rmtree(folder)
        with TextModel(path) as ours:
            saved.compare(ours, library)


@pytest.mark.parametrize("make", [saved.splade, saved.classifier, saved.cross_encoder, saved.tagger])
def test_random_settings_beside_another_exporters_whole_model(make, export, tmp_path):
    graph = export(drawn(make, 0, tmp_path)[0], make)
    for seed in (10, 11):
        folder, library = drawn(make, seed, tmp_path)
        with TextModel(as_foreign(graph, folder)) as ours:
            saved.compare(ours, library)


def test_layout_of_early_releases(export, tmp_path):
    """The encoder has a folder of its own, and the length and lower-casing are the module's."""
    folder = tmp_path / "old"
    saved.encoder(folder / "0_Transformer", random.Random(0))
    edit(folder / "0_Transformer/tokenizer_config.json", do_lower_case=False)
    (folder / "0_Transformer/sentence_bert_config.json").write_text('{"max_seq_length": 19, "do_lower_case": true}')
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"word_embedding_dimension": 64, "pooling_mode_max_tokens": true}')
    listed = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(["Transformer", "Pooling"])
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    for path in (exported := export(folder), as_foreign(exported, folder)):
        with TextModel(path) as ours:
            assert ours.longest == 19
            saved.compare(ours, st.SentenceTransformer(str(folder), device="cpu"))


def test_engine_keeps_the_vectors_of_a_querys_mask_tokens(export, tmp_path):
    """They lie where the attention mask is 0, which an engine would otherwise skip."""
    folder, _ = drawn(saved.colbert, 0, tmp_path)
    edit(folder / "sentence_bert_config.json", query_expansion={"strategy": "fixed", "length": 16, "attend": False})
    path = export(folder, saved.colbert)
    build(path, engine := tmp_path / "engine", Settings(backend="direct", batch_size=(2,)))
    with TextModel(engine) as ours:
        saved.compare(ours, st.MultiVectorEncoder(str(folder), device="cpu"), tolerance=1e-2)
    served = package(engine, tmp_path / "models")
    assert Artifact.at(served / "1/engine").record() == Artifact.at(path).record()
    assert json.loads((served / "text.json").read_text())["routes"]["query"]["expansion"]["length"] == 16


def test_lora_is_merged_with_its_base(export, tmp_path):
    import peft

    base = saved.encoder(tmp_path / "base", random.Random(0))
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, target_modules=["query", "dense"])
    adapted = peft.get_peft_model(
        transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3), config
    )
    adapted.eval().save_pretrained(tmp_path / "adapter")
    fuse(export(tmp_path / "adapter"), tmp_path / "fused.onnx", Settings(strict=True))
    assert all(node.domain for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    inputs = transformers.AutoTokenizer.from_pretrained(base)("red ferry", return_tensors="pt")
    with TextModel(tmp_path / "fused.onnx") as ours, torch.no_grad():
        found = ours.run(["red ferry"])[0]["scores"]
        np.testing.assert_allclose([*found.values()], adapted(**inputs).logits[0].softmax(0), atol=1e-5)


def test_lora_of_an_embedding_model(export, tmp_path):
    import peft

    model = st.SentenceTransformer(saved.encoder(tmp_path / "base", random.Random(0)), device="cpu")
    model.add_adapter(peft.LoraConfig(init_lora_weights=False))
    library = saved.save_and_load(model, tmp_path / "adapter")
    fuse(export(tmp_path / "adapter"), tmp_path / "fused.onnx", Settings(strict=True))
    with TextModel(tmp_path / "fused.onnx") as ours:
        saved.compare(ours, library)


def test_setting_that_is_not_carried_stops_the_export(export, tmp_path):
    folder, _ = drawn(saved.reranker_of_modules, 0, tmp_path)
    padding = {"padding": "max_length", "max_length": 40, "padding_side": "left"}
    edit(folder / "sentence_bert_config.json", processing_kwargs={"text": padding})
    with pytest.raises(BertfuseError, match="would differ from that of sentence-transformers"):
        export(folder, saved.reranker_of_modules)


def test_what_cannot_be_carried_is_named(export, bert_folder, tmp_path):
    folder, library = drawn(saved.colbert, 0, tmp_path)
    library.append(HierarchicalTokenPooling(pool_factor=2))
    library.save(str(folder), create_model_card=False)
    with pytest.raises(BertfuseError, match="HierarchicalTokenPooling module is not supported"):
        export(folder)
    folder, _ = drawn(saved.reranker_of_modules, 1, tmp_path)
    edit(folder / "config_sentence_transformers.json", activation_fn="torch.nn.Hardswish")
    with pytest.raises(BertfuseError, match="activation Hardswish"):
        export(folder)
    for task in ("sparse-embedding", "multi-vector-embedding", "cross-encoder"):
        with pytest.raises(BertfuseError, match=f"has no weights for .* which {task} needs"):
            export(bert_folder, task=task)


def test_tokenizer_with_no_fast_form_is_named(export, tmp_path, capsys):
    folder, _ = drawn(saved.classifier, 0, tmp_path)
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join(models.WORDS))
    inputs = ["input_ids", "attention_mask", "token_type_ids"]
    config = {"tokenizer_class": "BertJapaneseTokenizer", "model_input_names": inputs}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    path = export(folder, saved.classifier)
    assert "BertJapaneseTokenizer has no fast form" in capsys.readouterr().err
    with pytest.raises(BertfuseError, match="BertJapaneseTokenizer has no fast form"):
        TextModel(path)


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("modules.json", "[", "modules.json is not JSON"),
        ("modules.json", '[{"type": "sentence_transformers.base.modules.Router", "path": ""}]', "is a Router"),
        ("sentence_bert_config.json", '{"modality_config": {"text": {"method_output_name": "other"}}}', "other"),
        ("1_Pooling/config.json", '{"pooling_mode": "median"}', "median"),
        ("config_sentence_transformers.json", '{"model_type": "ColBERT"}', "PyLate"),
        ("config_sentence_transformers.json", '{"truncate_dim": "8"}', "truncate_dim"),
    ],
)
def test_folder_that_cannot_be_followed_leaves_only_tensors(file, content, said, bert_onnx, bert_folder, tmp_path):
    st.SentenceTransformer(str(bert_folder), device="cpu").save(str(tmp_path), create_model_card=False)
    (tmp_path / file).write_text(content)
    with pytest.raises(BertfuseError, match=said):
        TextModel(path := as_foreign(bert_onnx, tmp_path))
    if said == "median":
        fuse(path, fused := tmp_path / "fused.onnx", Settings())
        assert Session(fused).output_names == ["last_hidden_state", "pooler_output"]
        with pytest.raises(BertfuseError, match=said):
            TextModel(fused)


def test_mistakes_in_a_call_are_explained(export, tmp_path):
    class Table(list):
        columns = ("text",)

    path = export(drawn(saved.reranker_of_modules, 0, tmp_path)[0], saved.reranker_of_modules)
    with TextModel(path) as reranker, pytest.raises(BertfuseError, match="text 2 is a single text, but a reranker"):
        reranker.run([("a", "b"), "c"])
    with TextModel(export(drawn(saved.prompt_left_out, 1, tmp_path)[0], saved.prompt_left_out)) as model:
        for table in ({"text": ["a"]}, Table(["text"])):
            with pytest.raises(BertfuseError, match="pass its column of texts"):
                model.embed(table)
        with pytest.raises(BertfuseError, match="no prompt named 'qeury': choose from query, document"):
            model.embed(["a"], prompt_name="qeury")


@pytest.mark.parametrize("call", ["run", "embed", "stream"])
def test_cut_texts_warn_once_at_the_callers_line(call, bert_onnx, bert_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.text.model._CHUNK_TEXTS", 2)
    st.SentenceTransformer(str(bert_folder), device="cpu").save(str(tmp_path), create_model_card=False)
    with (
        TextModel(as_foreign(bert_onnx, tmp_path)) as model,
        pytest.warns(UserWarning, match="first is text 3") as told,
    ):
        assert len(list(getattr(model, call)(["a", "b", *["long " * 40] * 5]))) == 7
    assert [warning.filename for warning in told] == [__file__]
