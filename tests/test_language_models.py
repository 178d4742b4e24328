"""Causal models as embedders and rerankers, against sentence-transformers."""

import numpy as np
import pytest
import sentence_transformers as st
import tokenizers
import torch
import transformers

from pipeline import TextModel
from pipeline.artifact.record import PROMPT_SLOT, TEXT_SLOTS
from pipeline.passes.fusion import fuse_model
from pipeline.passes.io.reading import read_model
from pipeline.passes.ir.graph import longest_sequence
from pipeline.plugins import ops
from pipeline.plugins.errors import BertfuseError
from pipeline.settings import Settings
from pipeline.stages.export import export
from tests import graphs, models, saved

pytestmark = pytest.mark.filterwarnings("ignore:.* were cut at")

CHAT = "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content | trim }}</s>{% endfor %}<s>so"
ONLY_USERS = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"


def language_model(folder, template):
    words = ["<pad>", "<s>", "</s>", "yes", "no", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": 1, "head_dim": 32, "vocab_size": len(words)}
    models.make("qwen3", "ForCausalLM", tie_word_embeddings=True, **sizes).save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, model_max_length=48, **special
    ).save_pretrained(folder)
    return str(folder)


def test_language_model_embeds_through_its_chat_template(tmp_path, capfd):
    export(folder := language_model(tmp_path, CHAT), path := tmp_path / "model.onnx", Settings())
    assert "generates no text" in "".join(capfd.readouterr())
    library = st.SentenceTransformer(folder, device="cpu")
    with TextModel(path) as ours:
        saved.compare(ours, library)
        texts = [f"{{{{ 1 + 1 }}}} {PROMPT_SLOT}", f" {TEXT_SLOTS[0]}\n"]
        np.testing.assert_allclose(ours.embed(texts, prompt="p"), library.encode(texts, prompt="p"), atol=1e-4)


def test_reranker_scores_two_rows_of_the_language_head(tmp_path):
    export(folder := language_model(tmp_path, CHAT), path := tmp_path / "model.onnx", Settings(task="cross-encoder"))
    with TextModel(path) as ours:
        saved.compare(ours, st.CrossEncoder(folder, device="cpu"))
    fuse_model(model := read_model(path))
    assert [node.op for node in model.graph.nodes if not ops.is_plugin(node)] == []


def test_template_that_drops_the_pair_is_refused(tmp_path):
    with pytest.raises(BertfuseError, match="roles query and document"):
        export(language_model(tmp_path, ONLY_USERS), tmp_path / "model.onnx", Settings(task="cross-encoder"))


@pytest.mark.parametrize(
    ("scheme", "longest"),
    [
        ({"rope_type": "dynamic", "factor": 2.0}, 130),
        ({"rope_type": "longrope", "short_factor": [1.5] * 16, "long_factor": [9.0] * 16, "factor": 2.0}, 65),
    ],
    ids=["dynamic", "longrope"],
)
def test_rotary_positions_that_stretch_are_taken_up_to_where_that_starts(scheme, longest, tmp_path):
    scheme = {"rope_theta": 100.0, **scheme, **({"original_max_position_embeddings": 65} if longest == 65 else {})}
    library = models.make("llama", num_hidden_layers=1, rope_parameters=scheme)
    library.save_pretrained(tmp_path)
    export(str(tmp_path), path := tmp_path / "model.onnx", Settings(task="hidden-states"))
    fuse_model(model := read_model(path))
    assert (longest_sequence(model.graph), all(map(ops.is_plugin, model.graph.nodes))) == (longest, True)
    inputs = graphs.feeds_for(np.ones((1, longest)))
    wanted = library(torch.from_numpy(inputs["input_ids"])).last_hidden_state.detach()
    np.testing.assert_allclose(graphs.reference(model, inputs)["last_hidden_state"], wanted, atol=1e-4)
