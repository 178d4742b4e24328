"""Code written for sentence-transformers, LangChain or MTEB gets the same results from a TextModel."""

import asyncio
import random

import numpy as np
import pytest
import torch

import pipeline
from pipeline import BertfuseError, TextModel
from pipeline.settings import Settings
from pipeline.stages.export import export
from pipeline.text import similarity
from tests import saved

pytestmark = pytest.mark.filterwarnings("ignore:.*were cut at")
TEXTS = ["red ferry", "a blue boat", "seven", "oslo is a city", "it leaves at nine", "why"]


def both(make, tmp_path_factory, **settings):
    work = tmp_path_factory.mktemp(make.__name__)
    model = make(work / "encoder", random.Random(0))
    for name, value in settings.items():
        setattr(model, name, value)
    library = saved.save_and_load(model, work / "saved")
    export(str(work / "saved"), work / "model.onnx", Settings())
    return TextModel(work / "model.onnx"), library


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    prompts = {"query": "q: ", "document": "d: ", "topic": "on "}
    return both(saved.two_towers, tmp_path_factory, prompts=prompts, default_prompt_name=None, truncate_dim=32)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return both(saved.reranker_of_modules, tmp_path_factory, activation_fn=torch.nn.Sigmoid())


def assert_same(found, wanted):
    assert np.shape(found) == np.shape(wanted)
    np.testing.assert_allclose(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("call", ["encode", "encode_query", "encode_document"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prompt_name": "query", "batch_size": 2, "show_progress_bar": False},
        {"prompt_name": "topic", "normalize_embeddings": True, "truncate_dim": 8},
        {"prompt": "x ", "prompt_name": "topic", "truncate_dim": 48},
        {"convert_to_tensor": True},
    ],
)
def test_encode(embedder, call, options):
    for texts in (TEXTS, np.array(TEXTS), TEXTS[0]):
        found, wanted = (getattr(model, call)(texts, **options) for model in embedder)
        assert (type(found), found.dtype) == (type(wanted), wanted.dtype)
        assert_same(found, wanted)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"precision": "int8"}, "precision='int8'"),
        ({"output_value": "token_embeddings"}, "output_value"),
        ({"normalise_embeddings": True}, "normalise_embeddings"),
        ({"truncate_dim": -4}, "positive"),
        ({"prompt_name": "topics"}, "no prompt named 'topics'"),
    ],
)
def test_argument_that_would_change_the_answer_is_never_ignored(embedder, options, said):
    with pytest.raises(BertfuseError, match=said):
        embedder[0].encode(TEXTS, **options)


@pytest.mark.parametrize("name", ["cosine", "dot", "euclidean", "manhattan", "maxsim", "meanmaxsim"])
def test_similarity_functions(name):
    from scipy.sparse import csr_array
    from sentence_transformers import SimilarityFunction

    noise = np.random.default_rng(0)
    if "maxsim" in name:
        a, b = ([noise.standard_normal((n, 8), np.float32) for n in sizes] for sizes in ((3, 5), (7, 2)))
        forms = [list]
    else:
        a, b = np.maximum(noise.standard_normal((2, 3, 8), np.float32), 0)
        forms = [np.array, list, csr_array, torch.from_numpy]
    for form in forms:
        assert_same(similarity.all_pairs(name, form(a), form(b)), SimilarityFunction.to_similarity_fn(name)(a, b))
        wanted = SimilarityFunction.to_similarity_pairwise_fn(name)(a, b)
        assert_same(similarity.pairwise(name, form(a), form(b)), wanted)


def test_similarity_of_one_query_gives_a_tensor_for_tensors(embedder):
    for as_tensor in (False, True):
        found, wanted = (
            model.similarity(*(model.encode(each, convert_to_tensor=as_tensor) for each in ("red", TEXTS)))
            for model in embedder
        )
        assert isinstance(found, torch.Tensor if as_tensor else np.ndarray)
        assert_same(found, wanted)


@pytest.mark.parametrize("make", [saved.splade, saved.colbert], ids=lambda make: make.__name__)
def test_sparse_and_multi_vector_search(make, tmp_path_factory):
    models = both(make, tmp_path_factory)
    for queries in (TEXTS[:2], TEXTS[0]):
        for options in ({}, {"convert_to_numpy": False} if make is saved.colbert else {"convert_to_tensor": True}):
            assert_same(
                *(
                    model.similarity(model.encode_query(queries, **options), model.encode_document(TEXTS, **options))
                    for model in models
                )
            )


@pytest.mark.parametrize("options", [{}, {"activation_fn": torch.nn.Identity()}, {"prompt": "is "}])
def test_predict_and_rank(reranker, options):
    for pairs in (saved.PAIRS, [list(pair) for pair in saved.PAIRS], saved.PAIRS[0]):
        assert_same(*(model.predict(pairs, **options) for model in reranker))
    found, wanted = (model.rank("why", TEXTS, top_k=4, return_documents=True, **options) for model in reranker)
    assert found == [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in wanted]
    assert reranker[0].rank("why", []) == []


def test_call_of_another_kind_of_model_is_named(embedder, reranker):
    with pytest.raises(BertfuseError, match=r"sentence embedding model, which has no predict\(\)"):
        embedder[0].predict(saved.PAIRS)
    with pytest.raises(BertfuseError, match=r"scoring model, which has no encode\(\)"):
        reranker[0].encode(TEXTS)


def test_langchain_vector_store(embedder):
    stores = pytest.importorskip("langchain_core.vectorstores")
    ours, library = embedder
    store = stores.InMemoryVectorStore.from_texts(TEXTS, ours)
    (scores,) = library.similarity(library.encode_query("boat"), library.encode_document(TEXTS)).tolist()
    wanted = [(text, pytest.approx(score, abs=1e-4)) for score, text in sorted(zip(scores, TEXTS, strict=True))[::-1]]
    for hits in (
        store.similarity_search_with_score("boat", 6),
        asyncio.run(store.asimilarity_search_with_score("boat", 6)),
    ):
        assert [(document.page_content, score) for document, score in hits] == wanted


def test_mteb_task_on_local_pairs(embedder):
    mteb, datasets = pytest.importorskip("mteb"), pytest.importorskip("datasets")
    pairs = [(a, b) for a in TEXTS for b in TEXTS if a < b]
    rows = [{"sentence1": a, "sentence2": b, "score": len(set(a) & set(b)) / 2} for a, b in pairs]
    scores = []
    for model in (pipeline.MtebEncoder(embedder[0], "test/ours"), embedder[1]):
        task = mteb.get_task("STSBenchmark.v2", eval_splits=["test"])
        task.dataset, task.data_loaded = datasets.DatasetDict(test=datasets.Dataset.from_list(rows)), True
        scores.append(mteb.evaluate(model, task, cache=None, show_progress_bar=False)[0].get_score())
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
