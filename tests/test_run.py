"""Text in, answers out, beside the libraries that the models come from."""

import json
import subprocess
import sys

import numpy as np
import pyarrow
import pytest
import transformers
from pyarrow import parquet
from sentence_transformers import SentenceTransformer

import pipeline
from pipeline import BertfuseError, TextModel
from pipeline.commands.run import run
from pipeline.text import model as text_model
from pipeline.text.columns import Columns
from tests import models
from tests.test_evaluate import fused_file

TEXTS = ["one", "Café, two; and 2", "three three three", "4"]


@pytest.fixture(scope="module")
def embedder(bert_folder, tmp_path_factory):
    """It cuts texts at 40 tokens, well short of its position table."""
    library = SentenceTransformer(str(bert_folder), device="cpu")
    library.max_seq_length = 40
    library.save(str(folder := tmp_path_factory.mktemp("embedder")))
    return fused_file(folder), library


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(text_model, "_CHUNK_TEXTS", 3)


def test_embeddings_equal_encode_and_cuts_are_told(embedder):
    path, library = embedder
    with TextModel(path) as model, pytest.warns(UserWarning, match="1 of the texts .* were cut at 40 tokens"):
        found = model.embed(iter(texts := [*TEXTS, "long text " * 20, ""]))
    np.testing.assert_allclose(found, library.encode(texts), atol=1e-4)


def test_engine_folder_from_standard_input(embedder, tmp_path):
    engine = pipeline.compile(embedder[0], tmp_path / "engine", batch_size=2, sequence_length=24, backend="direct")
    command, given = [sys.executable, "-m", "pipeline", "run", engine], "\ufeff" + "\r\n\r\n".join([*TEXTS, "x" * 30])
    done = subprocess.run(command, input=given, capture_output=True, text=True)
    assert "Cut 1 of 5 texts at 24 tokens" in done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()][:4]
    assert [row["text"] for row in rows] == TEXTS
    np.testing.assert_allclose([row["embedding"] for row in rows], embedder[1].encode(TEXTS), atol=2e-2)


def test_parquet_in_and_both_array_formats_out(embedder, tmp_path):
    parquet.write_table(pyarrow.table({"id": range(12), "Text": TEXTS * 3}), tmp_path / "in.parquet")
    for name in ("out.npy", "out.parquet"):
        run(embedder[0], [], None, tmp_path / "in.parquet", tmp_path / name)
    np.testing.assert_allclose(found := np.load(tmp_path / "out.npy"), embedder[1].encode(TEXTS * 3), atol=1e-4)
    assert parquet.read_table(tmp_path / "out.parquet").to_pydict() == {
        "row": [*range(12)],
        "text": TEXTS * 3,
        "cut": [False] * 12,
        "embedding": found.tolist(),
    }


def test_records_say_their_row_their_kept_cells_and_whether_they_were_cut(embedder, tmp_path, capsys):
    texts = ["red", "", "long text " * 20, "oslo"]
    rows = f"a,007,red\n\nb,8,\n,,\nc,9,{texts[2]}\nd,10,oslo\n"
    (source := tmp_path / "in.csv").write_text("cut,id,message\n" + rows)
    run(embedder[0], [], None, source, tmp_path / "out.jsonl", columns=Columns("message", keep=("id", "cut")))
    found = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    np.testing.assert_allclose([each.pop("embedding") for each in found], embedder[1].encode(texts), atol=1e-4)
    assert found == [
        {"row": row, "id": number, "input_cut": letter, "text": text, "cut": text is texts[2]}
        for row, number, letter, text in zip([0, 1, 3, 4], ["007", "8", "9", "10"], "abcd", texts, strict=True)
    ]
    said = capsys.readouterr().err
    assert all(part in said for part in ("Blank lines skipped: 2.", "empty text: 1.", "written as 'input_cut'"))


def test_kept_column_that_changes_its_type_keeps_the_answers_before_it(embedder, tmp_path):
    (source := tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"id": n, "text": "a"}) for n in (1, 2, 3, 4.5)))
    with pytest.raises(BertfuseError, match="'id' do not fit one Parquet type"):
        run(embedder[0], [], None, source, tmp_path / "out.parquet", columns=Columns(keep=("id",)))
    assert parquet.read_table(tmp_path / "out.parquet")["id"].to_pylist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("texts", "output", "options", "said"),
    [
        ([], "out.npy", {"columns": Columns(keep=("id",))}, "holds only the vectors"),
        (["a"], "out.jsonl", {"columns": Columns("body")}, "give it with --input"),
        (["a"], "out.jsonl", {"prompt": "", "prompt_name": "query"}, "either --prompt-name or --prompt"),
    ],
)
def test_flags_that_cannot_apply_are_refused(texts, output, options, said, tmp_path):
    (source := tmp_path / "in.csv").write_text("id,text\n1,a\n")
    with pytest.raises(BertfuseError, match=said):
        run(tmp_path / "unopened.onnx", texts, None, None if texts else source, tmp_path / output, **options)


@pytest.mark.parametrize("bad", [b'{"text": ', b'{"text": "caf\xe9"}', b'{"text": "a", "text_pair": "b"}'])
def test_bad_line_keeps_earlier_answers_and_an_earlier_file(bad, embedder, tmp_path):
    (source := tmp_path / "in.jsonl").write_bytes(b'{"text": "fine"}\n' * 7 + bad + b'\n{"text": "late"}')
    (output := tmp_path / "out.npy").write_bytes(b"earlier")
    with pytest.raises(BertfuseError, match="line 8"):
        run(embedder[0], [], None, source, output)
    assert output.read_bytes() == b"earlier"
    assert np.load(tmp_path / "out.partial1.npy").shape == (7, 64)


@pytest.mark.parametrize(
    ("source", "content", "output", "said"),
    [
        ("a.csv", "first,second\n", "out.jsonl", "columns are 'first', 'second': choose one with --text-column"),
        ("a.csv", "Text,text\na,b\n", "out.jsonl", "both 'Text' and 'text'"),
        ("a.jsonl", "1" * 5000, "out.jsonl", "line 1 cannot be read"),
        ("a.txt", "fine", "out.csv", r"\.jsonl or \.parquet or \.npy"),
        ("a.jsonl", '"fine"', "a.jsonl", "is the input too"),
        ("a.parquet", "fine", "out.jsonl", "cannot be read as Parquet"),
        ("a.txt", "\n", "out.jsonl", "holds no example"),
    ],
    ids=lambda value: value[:20],
)
def test_mistake_is_explained_and_writes_nothing(source, content, output, said, embedder, tmp_path):
    (tmp_path / source).write_text(content)
    with pytest.raises(BertfuseError, match=said):
        run(embedder[0], [], None, tmp_path / source, tmp_path / output)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(source, content)]


@pytest.mark.parametrize(
    "config", [{"num_labels": 3}, {"num_labels": 3, "problem_type": "multi_label_classification"}, {"num_labels": 1}]
)
def test_scores_of_pairs_equal_the_pipelines(config, tmp_path):
    folder = models.save(tmp_path, "bert", "ForSequenceClassification", **config)
    run(fused_file(folder), TEXTS, "why", None, tmp_path / "out.parquet")
    pairs = [{"text": "why", "text_pair": text} for text in TEXTS]
    wanted = transformers.pipeline("text-classification", str(folder), device="cpu")(pairs)
    for found, best in zip(parquet.read_table(tmp_path / "out.parquet").to_pylist(), wanted, strict=True):
        assert (found.get("label", "LABEL_0"), found["score"]) == (
            best["label"],
            pytest.approx(best["score"], abs=1e-4),
        )


def test_half_of_a_pair_is_refused_by_a_reranker_but_embedded(embedder, tmp_path):
    reranker = fused_file(models.save(tmp_path, "bert", "ForSequenceClassification", num_labels=1))
    (source := tmp_path / "in.csv").write_text("query,document\nwhen,at seven\n")
    with pytest.raises(BertfuseError, match="line 2 has the column 'query' but no second text"):
        run(reranker, [], None, source, tmp_path / "out.jsonl")
    run(embedder[0], [], None, source, tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["text"] == "when"


def test_entities_equal_the_pipelines(tmp_path):
    labels = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
    folder = models.save(tmp_path, "bert", "ForTokenClassification", id2label=labels)
    run(fused_file(folder), [" ", *TEXTS], None, None, tmp_path / "out.parquet")
    nothing, *found = parquet.read_table(tmp_path / "out.parquet")["entities"].to_pylist()
    wanted = transformers.pipeline("token-classification", str(folder), aggregation_strategy="simple", device="cpu")
    assert not nothing
    assert any(found)
    for entities, text in zip(found, TEXTS, strict=True):
        assert [(e["label"], e["start"], e["end"], e["score"]) for e in entities] == [
            (e["entity_group"], e["start"], e["end"], pytest.approx(e["score"], abs=1e-4)) for e in wanted(text)
        ]


def test_answer_span_and_a_question_that_is_too_long(tmp_path):
    with TextModel(fused_file(models.save(tmp_path, "bert", "ForQuestionAnswering"))) as model:
        (found,) = model.run([("what", context := "some long context " * 30)])
        assert found["answer"] == context[found["start"] : found["end"]] != ""
        assert 0 < found["score"] < 1
        answers = model.stream([("what", context), (context[:120], context)])
        assert next(answers) == found
        with pytest.raises(BertfuseError, match="text 2 has a question of more than"):
            next(answers)
        with pytest.raises(BertfuseError, match="takes a pair of texts"):
            model.run(["alone"])


def test_hidden_states_are_refused(bert_onnx):
    with pytest.raises(BertfuseError, match="--task sentence-embedding"):
        TextModel(bert_onnx)
