"""Reading labelled data, and scoring a model on it."""

import json

import numpy as np
import pytest
import torch
import transformers

from pipeline import BertfuseError
from pipeline.artifact.loading import Artifact
from pipeline.commands.evaluate import evaluate
from pipeline.settings import Settings
from pipeline.stages.export import export
from pipeline.stages.fuse import fuse
from pipeline.text import squad
from pipeline.text.readers import read_examples
from pipeline.text.tokenising import SharedTokenizer
from tests import models

ROWS = [(("Fine, thanks", "Café"), "1"), (("No; never", 'A "b"'), "0")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", '"Fine, thanks",Café,1\nNo; never,"A ""b""",0\n'),
        (
            "excel.csv",
            "\ufeffMy data;;\r\n\r\nLabel;Sentence 1;Sentence 2\r\n"
            '1;Fine, thanks;Café\r\n;;\r\n0;"No; never";"A ""b"""\r\n',
        ),
        ("tabs.tsv", 'id\ttext\ttext_pair\tlabel\n7\tFine, thanks\tCafé\t1\n8\tNo; never\tA "b"\t0'),
        ("lines.jsonl", "\r\n\r\n".join(json.dumps({"query": a, "passage": b, "score": c}) for (a, b), c in ROWS)),
    ],
)
def test_files_as_people_save_them(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert [(example.texts, example.target) for example in read_examples(tmp_path / name)] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", b"text,label\nfine,1\nwell, well,0\n", "line 3 has 3 cells"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2 is not JSON"),
        ("a.csv", b'text\n"two\nlines"\n"stray\nnext\n', "line 4 opens a quote"),
        ("a.csv", b"query,text\nwhen,at seven\n", "both 'query' and 'text'"),
        ("a.jsonl", b'{"words": "a"}', "line 1 has no text"),
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.txt", "cafe".encode("utf-16-le"), "not UTF-8"),
        ("a.json", b'{"version": 1}', "SQuAD's layout"),
        ("a.txt", b"\n\n", "holds no example"),
    ],
)
def test_bad_file_is_explained(name, content, said, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BertfuseError, match=said):
        read_examples(tmp_path / name)


@pytest.mark.parametrize(
    ("answer", "right", "scores"),
    [
        ("The  Cat!", ["cat"], (1, 1)),
        ("black cat", ["dog", "cat sat down"], (0, 0.4)),
        ("", [], (1, 1)),
        ("cat", [], (0, 0)),
    ],
)
def test_squad_scores(answer, right, scores):
    assert squad.exact_and_f1(answer, right) == pytest.approx(scores)


def fused_file(folder):
    export(str(folder), folder / "model.onnx", Settings())
    fuse(folder / "model.onnx", folder / "fused.onnx", Settings())
    return folder / "fused.onnx"


def test_accuracy_with_label_names(tmp_path):
    folder = models.save(tmp_path, "bert", "ForSequenceClassification", id2label={0: "bad", 1: "good"})
    texts = ["one", "two two", "three three three", "four"]
    feeds = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    labels = (
        transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**feeds).logits.argmax(1)
        ^ torch.eye(4)[0].int()
    )
    (tmp_path / "data.csv").write_text(
        "\n".join(f"{t},{['Bad', 'Good'][n]}" for t, n in zip(texts, labels, strict=True))
    )
    results = evaluate(fused_file(folder), tmp_path / "data.csv")
    assert results["scores"] == results["reference"] == {"accuracy, %": 75}


def test_spans_grow_to_words_and_add_up_as_in_the_pipeline(bert_onnx):
    (window,) = SharedTokenizer(Artifact.at(bert_onnx).tokenizer()).encode([("q", context := "Ab c ab")], 64)
    assert window.tokens[3:8] == ["a", "##b", "c", "a", "##b"]
    chances = np.full(len(window), 1e-12)
    chances[[0, 4, 5, 7]] = 0.0001, 0.3, 0.3999, 0.3
    span = squad.best_span(context, [(window, [np.log(chances)] * 2)])
    assert (span.answer, span.start, span.end, span.no_answer) == ("Ab", 0, 2, False)
    assert span.score == pytest.approx(2 * 0.3**2)
    assert squad.squad_answer(context, [(window, [np.log(chances)] * 2)], may_abstain=True) == "c"


def test_answer_is_found_in_a_later_window(tmp_path):
    path, context = fused_file(models.save(tmp_path, "bert", "ForQuestionAnswering")), "a " * 300 + "x y"
    (first,) = SharedTokenizer(Artifact.at(path).tokenizer()).encode([("q", context)], 64, stride=16)
    windows = [(w, [1.0 * (np.array(w.tokens) == token) for token in "xy"]) for w in [first, *first.overflowing]]
    assert squad.squad_answer(context, windows, may_abstain=True) == "x y"
    question = {"id": "1", "question": "q", "answers": [{"text": "x y"}]}
    (tmp_path / "squad.json").write_text(
        json.dumps({"data": [{"paragraphs": [{"context": context, "qas": [question]}]}]})
    )
    results = evaluate(path, tmp_path / "squad.json")
    assert set(results["scores"]) == {"exact match", "F1"}
    assert results["agreement"] == {"same answers, %": 100}


def test_equal_scores_and_another_models_reference_are_refused(bert_onnx, tmp_path):
    path = fused_file(models.save(tmp_path, "bert", "ForSequenceClassification", num_labels=1))
    (data := tmp_path / "data.csv").write_text("text,score\na,1\nb,1\nc,2\n")
    with pytest.raises(BertfuseError, match="every example has the score 1"):
        evaluate(path, data, limit=2)
    with pytest.raises(BertfuseError, match="the reference is another model"):
        evaluate(path, data, bert_onnx)
