"""Tiny models as their libraries save them, with settings drawn at random, and those libraries' answers."""

import string

import numpy as np
import pytest
import sentence_transformers as st
import torch
import transformers
from sentence_transformers.base.modules import Dense, Normalize, Router, Transformer
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask
from sentence_transformers.sentence_transformer.modules import LayerNorm, Pooling
from sentence_transformers.sparse_encoder.modules import SparseAutoEncoder, SparseStaticEmbedding, SpladePooling

from tests import models

TEXTS = ["red", "Ab, cd; Éf.", "a [SEP] b [MASK]", "", " ".join(f"{n} ferries" for n in range(30))]
PAIRS = [("why", text) for text in TEXTS] + [(TEXTS[-1], "so")]
_VOCABULARY = [*models.WORDS, *string.ascii_uppercase]
_TAGS = [
    ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"],
    ["O", "B-LOC", "I-LOC", "E-LOC", "S-LOC"],
    ["O", "B-LOC", "I-LOC", "L-LOC", "U-LOC"],
    ["NOUN", "VERB", "O", "date-of-birth", "X-O"],
]


def some(draw, **choices):
    """Each setting is left out as often as it takes any one value."""
    return {name: draw.choice(values) for name, values in choices.items() if draw.randrange(len(values) + 1)}


def encoder(folder, draw, head="", **config):
    models.make("bert", head, **{"num_hidden_layers": 1, **config}).save_pretrained(folder)
    settings = some(
        draw,
        truncation_side=["left"],
        model_max_length=[24, 50],
        do_lower_case=[False],
        strip_accents=[True, False],
        split_special_tokens=[True],
    )
    vocabulary = {word: index for index, word in enumerate(_VOCABULARY)}
    transformers.BertTokenizer(vocab=vocabulary, **settings).save_pretrained(folder)
    return str(folder)


def transformer(folder, draw, task="feature-extraction", head="", layers=1, **settings):
    processing = [{"text": {"max_length": 30}}, {"text": {"truncation": "longest_first", "padding": "longest"}}]
    settings |= some(draw, query_length=[16, 20], document_length=[18, 40], processing_kwargs=processing)
    config = {"num_labels": 3} if task == "sequence-classification" else {}
    return Transformer(
        encoder(folder, draw, head, num_hidden_layers=layers, **config), transformer_task=task, **settings
    )


def prompts(draw):
    saved = some(draw, query=["q: ", "Find "], document=["d: "], passage=["p "], topic=["the topic of "])
    return {"prompts": saved, "default_prompt_name": draw.choice([None, *saved]), "device": "cpu"}


def dense(*sizes, seed=0, **settings):
    torch.manual_seed(seed)
    return Dense(*sizes, **settings)


def prompt_left_out(folder, draw):
    pooling = Pooling(64, ("mean", "weightedmean"), include_prompt=False)
    modules = [transformer(folder, draw), pooling, dense(128, 48), Normalize()]
    return st.SentenceTransformer(modules=modules, **prompts(draw), **some(draw, truncate_dim=[8, 40]))


def two_towers(folder, draw):
    towers = [transformer(folder, draw), Transformer(str(folder), query_length=draw.choice([None, 17]))]
    towers[1].model.encoder.layer[0].output.dense.weight.data *= -1
    routes = {
        "document": [towers[0], Pooling(64, "cls")],
        "query": [towers[1], Pooling(64), dense(64, 64)],
        "code": [towers[0], Pooling(64, "max")],
    }
    return st.SentenceTransformer(modules=[Router(routes)], **prompts(draw))


def splade(folder, draw):
    modules = [transformer(folder, draw, "fill-mask", "ForMaskedLM"), SpladePooling()]
    return st.SparseEncoder(modules=modules, **prompts(draw), **some(draw, max_active_dims=[5, 60]))


def inference_free_splade(folder, draw):
    documents = [transformer(folder, draw, "fill-mask", "ForMaskedLM"), SpladePooling("sum", "log1p_relu")]
    queries = [SparseStaticEmbedding(documents[0].tokenizer, torch.linspace(1, 2, len(_VOCABULARY)))]
    router = Router.for_query_document(queries, documents)
    return st.SparseEncoder(modules=[router], **prompts(draw), **some(draw, max_active_dims=[5]))


def autoencoder(folder, draw):
    modules = [transformer(folder, draw), Pooling(64)]
    torch.manual_seed(0)
    modules.append(SparseAutoEncoder(64, 128, k=draw.choice([4, 16]), k_aux=16, normalize=True))
    return st.SparseEncoder(modules=modules, **prompts(draw))


def colbert(folder, draw, layers=1):
    expansion = {"strategy": draw.choice(["fixed", "min"]), "length": 16, "attend": draw.random() < 0.3}
    expansion |= some(draw, token=["z"])
    mask = some(
        draw,
        skiplist_words=[[",", ".", "unknown"]],
        skiplist_tasks=[["query", "document"]],
        keep_only_token_ids=[list(range(0, 100, 2))],
    )
    modules = [
        transformer(folder, draw, layers=layers, query_expansion=expansion if draw.random() < 0.8 else None),
        dense(64, 32, bias=False, activation_function=None, module_input_name="token_embeddings"),
        MultiVectorMask(**mask),
        Normalize("token_embeddings"),
    ]
    (model := st.MultiVectorEncoder(modules=modules, **prompts(draw))).truncate_dim = draw.choice([None, 8])
    return model


def _activation(draw):
    return some(draw, activation_fn=[torch.nn.Identity(), torch.nn.Tanh(), torch.nn.Sigmoid(), torch.nn.Softplus()])


def reranker_of_modules(folder, draw, layers=1):
    head = dense(64, 1, activation_function=None, module_output_name="scores")
    modules = [transformer(folder, draw, layers=layers), Pooling(64, "cls"), head]
    return st.CrossEncoder(modules=modules, **prompts(draw), **_activation(draw))


def cross_encoder(folder, draw):
    modules = [transformer(folder, draw, "sequence-classification", "ForSequenceClassification")]
    return st.CrossEncoder(modules=modules, **prompts(draw), **_activation(draw))


def classifier(folder, draw):
    kinds = some(draw, problem_type=["regression", "multi_label_classification", "single_label_classification"])
    labels = dict(enumerate(draw.sample(["good", "bad", "so-so", "2"], 3)))
    path = encoder(folder, draw, "ForSequenceClassification", id2label=labels, **kinds)
    return transformers.pipeline("text-classification", path, device="cpu")


def tagger(folder, draw):
    path = encoder(folder, draw, "ForTokenClassification", id2label=dict(enumerate(draw.choice(_TAGS))))
    return transformers.pipeline("token-classification", path, device="cpu")


def any_modules(folder, draw, layers=1):
    """Each draw is another graph, so this is for files that end after the encoder."""
    modes = draw.sample(Pooling.POOLING_MODES, draw.choice([1, 1, 2]))
    modules = [transformer(folder, draw, layers=layers), Pooling(64, modes, include_prompt=draw.random() < 0.5)]
    options = some(
        draw, bias=[False], use_residual=[True], activation_function=[None, torch.nn.GELU(), torch.nn.SiLU()]
    )
    width = 64 * len(modes)
    extras = [LayerNorm(width), dense(width, draw.choice([width, 24]), **options), Normalize()]
    modules += [module for module in extras if draw.random() < 0.6]
    return st.SentenceTransformer(modules=modules, **prompts(draw), **some(draw, truncate_dim=[8]))


def save_and_load(model, folder):
    """The library's model, as a user gets it from the folder."""
    if isinstance(model, transformers.Pipeline):
        model.save_pretrained(folder)
        model.tokenizer.model_max_length = min(model.tokenizer.model_max_length, 130)
        return model
    model.save(str(folder), create_model_card=False)
    return type(model)(str(folder), device="cpu")


def _close(found, wanted, tolerance):
    np.testing.assert_allclose(found, wanted, atol=tolerance, rtol=tolerance)


def _compare_embeddings(ours, library, tolerance):
    calls = [({}, library.encode, {}), ({"prompt": "about "}, library.encode, {"prompt": "about "})]
    calls += [({"prompt_name": name}, getattr(library, f"encode_{name}"), {}) for name in ("query", "document")]
    calls += [({"prompt_name": "query", "prompt": "x"}, library.encode_query, {"prompt": "x"})]
    others = library.prompts.keys() & {"topic", "passage"}
    calls += [({"prompt_name": name}, library.encode, {"prompt_name": name}) for name in others]
    if "code" in getattr(library[0], "sub_modules", ()):
        calls.append(({"prompt_name": "code"}, library.encode, {"task": "code"}))
    for our_options, encode, options in calls:
        for found, wanted in zip(ours.run(TEXTS, **our_options), encode(TEXTS, **options), strict=True):
            if "indices" in found:
                vector = np.zeros(len(wanted := wanted.to_dense()))
                vector[found["indices"]] = found["values"]
                _close(vector, wanted, tolerance)
            else:
                _close(*found.values(), wanted, tolerance)


def compare(ours, library, tolerance=1e-4):
    if isinstance(library, st.CrossEncoder):
        for options in ({}, {"prompt": "is "}, *({"prompt_name": name} for name in library.prompts)):
            found = [
                [*each["scores"].values()] if "scores" in each else each["score"] for each in ours.run(PAIRS, **options)
            ]
            _close(found, library.predict(PAIRS, **options), tolerance)
    elif isinstance(library, transformers.TextClassificationPipeline):
        for text in [*((text,) for text in TEXTS), *PAIRS]:
            wanted = library(dict(zip(["text", "text_pair"], text, strict=False)), top_k=None, truncation=True)
            (found,) = ours.run([text])
            assert found["scores"] == pytest.approx({each["label"]: each["score"] for each in wanted}, abs=tolerance)
            assert found["label"] == wanted[0]["label"]
    elif isinstance(library, transformers.Pipeline):
        for found, wanted in zip(ours.run(TEXTS), library(TEXTS, aggregation_strategy="simple"), strict=True):
            assert [(e["label"], e["start"], e["end"], e["score"]) for e in found["entities"]] == [
                (e["entity_group"], e["start"], e["end"], pytest.approx(e["score"], abs=tolerance)) for e in wanted
            ]
    else:
        _compare_embeddings(ours, library, tolerance)
