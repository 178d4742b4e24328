"""The text record in a file, and long contexts."""

import json
from types import SimpleNamespace

import numpy as np
import onnx_graphsurgeon as gs
import pytest
import tokenizers
import transformers

from pipeline import BertfuseError
from pipeline.artifact import beside, record, tokenizer
from pipeline.artifact.loading import Artifact
from pipeline.artifact.record import Record, Route, Task
from pipeline.passes.ir.model import Model
from pipeline.text import tokenising
from pipeline.text.processor import Processor

_GOOD = json.loads(record.as_json(Record(Task.LABEL, {"": Route("logits")}, labels=("no", "yes"))))


def classifier(metadata):
    return Model(gs.Graph(outputs=[gs.Variable("logits", np.float32, [None, 2])]), metadata)


@pytest.mark.parametrize("labels", ["[", '{"0": "a"}', "[0, 1]", '["one"]', '["a", "b", "c"]'])
def test_damaged_labels_of_an_old_file_are_refused(labels):
    with pytest.raises(BertfuseError, match="record is damaged"):
        record.read(classifier({record.LABELS: labels}), {})


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"format": 2}, "format 2, this release reads 1"),
        ({"task": "poetry"}, "poetry"),
        ({"labels": ["one"]}, "1 labels for 2 logits"),
        ({"activation": "exec"}, "activation cannot be 'exec'"),
        ({"truncate_dim": -1}, "truncate_dim cannot be -1"),
        ({"unheard_of": True}, "unheard_of"),
        ({"routes": {}}, "no route"),
        ({"routes": {"": {"output": "other"}}}, "no output 'other'"),
        ({"routes": {"": {"output": "logits", "token_weights": {"shape": [3], "data": "AAAAAA=="}}}}, "reshape"),
    ],
)
def test_damaged_record_is_refused(changes, said):
    assert record.read(classifier({record.KEY: json.dumps(_GOOD)}), {}).labels == ("no", "yes")
    with pytest.raises(BertfuseError, match=said):
        record.read(classifier({record.KEY: json.dumps(_GOOD | changes)}), {})


def test_tokenizer_config_overrules_tokenizer_json_beside_a_file(tmp_path):
    words = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    transformers.RobertaTokenizer({word: index for index, word in enumerate(words)}, []).save_pretrained(tmp_path)
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"add_prefix_space": True}))
    beside.adopt(model := classifier({}), tmp_path / "model.onnx")
    (wanted,) = transformers.AutoTokenizer.from_pretrained(tmp_path)("red ferry").encodings
    found = tokenizer.load(model.metadata).encode("red ferry")
    assert (found.ids, found.offsets) == (wanted.ids, wanted.offsets)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("before", [0, 1000, 2000])
def test_answer_is_found_anywhere_in_a_long_context(before, side, bert_onnx):
    target = Artifact.at(bert_onnx)
    routes = {"": Route("last_hidden_state", truncation_side=side)}
    target.model.metadata[record.KEY] = record.as_json(Record(Task.SPAN, routes, positions=130))
    processor, ids = Processor(target), list(map(target.tokenizer().token_to_id, "xy"))

    def points_at_x_and_y(feeds):
        return {name: 20.0 * (feeds["input_ids"] == i) for name, i in zip(target.signature.outputs, ids, strict=True)}

    context = "a " * before + "x b y" + " a" * (2000 - before)
    prepared = processor.prepare([("q", context)], processor.request(), [(8, 130)])
    (answer,) = processor.answers(prepared, points_at_x_and_y)
    assert (answer["answer"], answer["start"], prepared.cut) == ("x b y", 2 * before, [False])


def test_tokenizers_that_lose_windows_are_refused(monkeypatch, bert_onnx):
    class Forgetful:
        def __init__(self, _):
            self.enable_truncation = lambda _: None
            self.encode = lambda _: SimpleNamespace(overflowing=[])

    monkeypatch.setattr(tokenizers, "Tokenizer", Forgetful)
    tokenising.require_whole_overflow.cache_clear()
    with pytest.raises(BertfuseError, match="loses the later parts of long texts"):
        Processor(Artifact.at(bert_onnx))
