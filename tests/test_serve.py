"""Each route's fields, answers and errors, through the APIs' own clients where there is one."""

import random

import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from scipy.special import expit, softmax

from pipeline import Session, TextModel
from pipeline.artifact.record import Expansion, Record, Route, Task
from pipeline.text.modules import normalized
from pipeline.text.tokenising import SharedTokenizer
from tests.servers import LONGEST, Client, in_thread, letter_tokenizer, tiny_embedder, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*were cut at")
TEXTS = ["a ferry", "", "two, é 渡", "seven"]
LONG = " ".join("abcdefghijklmnopqrstuvwxyz0123")


def close(found, wanted):
    assert np.shape(found) == np.shape(wanted)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def with_task(folder, task, width, route=None, output="logits", **settings):
    by_token = task in (Task.ENTITIES, Task.MULTI_VECTOR)
    record = Record(task, {"": Route(output, max_length=LONGEST)} | (route or {}), **settings)
    return tiny_model(folder / "model.onnx", record, width, *((output, None) if by_token else (None, output)))


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with in_thread(path := tiny_embedder(tmp_path_factory.mktemp("embedder")), "key") as client, TextModel(path) as own:
        client.own, client.path = own, path
        yield client


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    path = with_task(tmp_path_factory.mktemp("reranker"), Task.SCORE, 1, needs_pairs=True)
    with in_thread(path) as client, TextModel(path) as own:
        client.logits = lambda query, texts: np.array([each["logit"] for each in own.run([(query, t) for t in texts])])
        yield client


def test_openai_client(embedder):
    wanted, raw = normalized(embedder.own.embed(TEXTS)), embedder.own.embed(TEXTS)
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="key", max_retries=0) as client:

        def vectors(given, **options):
            return [each.embedding for each in client.embeddings.create(model="any", input=given, **options).data]

        close(vectors(TEXTS), wanted)
        close(vectors(TEXTS, encoding_format="float"), wanted)
        close(vectors(TEXTS[0], dimensions=5), normalized(raw[:1, :5]))
        close(vectors(TEXTS, extra_body={"prompt_name": "query"}), normalized(embedder.own.embed(TEXTS, prompt="q ")))
        answer = client.embeddings.create(model="any", input=["ab", "c"])
        assert (answer.model, answer.usage.prompt_tokens, answer.usage.total_tokens) == ("tiny", 7, 7)
        assert [each.index for each in answer.data] == [0, 1]
        assert [each.id for each in client.models.list()] == ["tiny"]
        with pytest.raises(openai.BadRequestError, match="embeddings have 16") as caught:
            vectors("a", dimensions=17)
        assert caught.value.type == "invalid_request_error"
        with pytest.raises(openai.AuthenticationError) as caught:
            client.with_options(api_key="kex").embeddings.create(model="any", input="a")
        assert caught.value.code == "invalid_api_key"


def test_huggingface_client(embedder):
    client, raw = InferenceClient(embedder.url, api_key="key"), embedder.own.embed(TEXTS)
    close(client.feature_extraction(TEXTS[0]), normalized(raw[:1]))
    close(client.feature_extraction(TEXTS[0], normalize=False), raw[:1])
    close(client.feature_extraction("a", prompt_name="query", normalize=False), embedder.own.embed(["q a"]))
    left = client.feature_extraction(LONG, truncate=True, truncation_direction="left", normalize=False)
    close(left, embedder.own.embed([" ".join(LONG.split()[2 - LONGEST :])]))
    scores = InferenceClient(f"{embedder.url}/similarity", api_key="key").sentence_similarity(TEXTS[0], TEXTS[1:])
    close(scores, normalized(raw[1:]) @ normalized(raw[0]))


def test_long_texts_are_cut_and_counted_unless_that_is_refused(embedder):
    response = embedder.send("/embed", {"inputs": ["a", LONG], "normalize": False})
    close(response.content, embedder.own.embed(["a", LONG]))
    assert (response.getheader("x-truncated-texts"), response.getheader("x-compute-tokens")) == ("1", f"{3 + LONGEST}")
    refused = embedder.send("/embed", {"inputs": ["a", LONG], "truncate": False})
    assert (refused.status, "index 1 has more than 24 tokens" in refused.content["error"]) == (422, True)
    assert embedder.post("/embed", inputs="a " * (LONGEST - 2), truncate=False)


@pytest.mark.parametrize("side", ["Right", "Left"])
def test_token_ids_give_their_texts_vectors(embedder, side):
    texts = [*TEXTS, LONG]
    ids, wanted = [letter_tokenizer().encode(text).ids for text in texts], {"truncation_direction": side}
    close(embedder.post("/embed", inputs=ids, **wanted), embedder.post("/embed", inputs=texts, **wanted))
    close(embedder.post("/embed", inputs=ids[0]), embedder.post("/embed", inputs=texts[0]))


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        (b"{", 400, "not JSON"),
        (b"", 400, "not JSON"),
        (b'{"inputs": "\xff"}', 400, "UTF-8"),
        (b'{"inputs": "\\ud800 "}', 400, "UTF-8"),
        (b'{"x": ' + b"[" * 500_000, 400, "not JSON"),
        (b"[]", 422, "Expected `object`"),
        ({}, 422, "inputs"),
        ({"inputs": []}, 400, "no texts"),
        ({"inputs": [None]}, 422, "inputs[0]"),
        ({"inputs": ["a", [2, 3]]}, 422, "all texts"),
        ({"inputs": [[]]}, 422, "token ids"),
        ({"inputs": [40, 41]}, 422, "check_embedding_ctx_length"),
        ({"inputs": [2, 10**30, 3]}, 422, "token ids"),
        ({"inputs": [2, -1, 3]}, 422, "token ids"),
        ({"inputs": [2, 5, 3], "prompt_name": "query"}, 422, "no prompt"),
        ({"inputs": "a", "dimensions": 0}, 422, "dimensions"),
        ({"inputs": "a", "prompt_name": "topic"}, 422, "choose from query, document"),
        ({"inputs": "a", "truncation_direction": "up"}, 422, "truncation_direction"),
        ({"inputs": ["a"] * 2049}, 413, "limit is 2,048"),
        ({"inputs": "a" * (2**20 + 1)}, 413, "limit is 1,048,576"),
        (b" " * (2**22 + 1), 413, "limit of 4,194,304"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests(embedder, body, status, said):
    response = embedder.send("/embed", body)
    assert (response.status, list(response.content)) == (status, ["error", "error_type"])
    assert said in response.content["error"]


def test_routes_about_the_server(embedder):
    info = embedder.send("/info").content
    assert (info["model_id"], info["max_input_length"], list(info["model_type"])) == ("tiny", LONGEST, ["embedding"])
    assert "CPU" in info["runs_on"]
    statuses = [embedder.send(*each).status for each in (["/nowhere"], ["/embed"], ["/rerank", {}])]
    assert statuses == [404, 405, 424]
    before = embedder.metric('te_request_success{method="batch"}')
    embedder.post("/embed", inputs=TEXTS)
    assert embedder.metric('te_request_success{method="batch"}') == before + 1


@pytest.mark.parametrize("key", [None, "ke", "keys", "ké"])
def test_only_health_and_metrics_need_no_key(embedder, key):
    stranger = Client(embedder.port, key)
    assert [stranger.send(path).status for path in ("/health", "/metrics", "/info")] == [200, 200, 401]
    assert {stranger.send(path, {"inputs": "a"}).status for path in ("/", "/embed", "/embed_all", "/v2/rerank")} == {
        401
    }


def test_embed_all_gives_each_token_its_vector(embedder, tmp_path):
    def check(client, path, output):
        with Session(path) as session:
            for text, found in zip(TEXTS, client.post("/embed_all", inputs=TEXTS), strict=True):
                ids = np.array([letter_tokenizer().encode(text).ids])
                close(found, session.run({"input_ids": ids, "attention_mask": np.ones_like(ids)})[output][0])

    check(embedder, embedder.path, "token_embeddings")
    assert embedder.send("/embed_all", {"inputs": ["a"] * 33}).status == 413
    with in_thread(path := tiny_model(tmp_path / "bare.onnx", None, 8, "last_hidden_state", None)) as client:
        check(client, path, "last_hidden_state")
        assert "use /embed_all" in client.send("/embed", {"inputs": "a"}).content["error"]


def test_multi_vector_queries_are_filled_up(tmp_path):
    route = {"query": Route("token_embeddings", max_length=LONGEST, expansion=Expansion(12, 4, True))}
    path = with_task(tmp_path, Task.MULTI_VECTOR, 8, route, "token_embeddings")
    with in_thread(path) as client, TextModel(path) as own:
        found = client.post("/embed_all", inputs=TEXTS, prompt_name="query")
        close(found, [each["embeddings"] for each in own.run(TEXTS, prompt_name="query")])
        assert len(found[0]) == 12


def test_embed_sparse(tmp_path):
    path = with_task(tmp_path, Task.SPARSE, 50, {"": Route("logits", max_active_dims=5)})
    with in_thread(path) as client, TextModel(path) as own:
        for found, wanted in zip(client.post("/embed_sparse", inputs=TEXTS), own.run(TEXTS), strict=True):
            assert [each["index"] for each in found] == wanted["indices"].tolist()
            close([each["value"] for each in found], wanted["values"])
        assert client.send("/embed_all", {"inputs": "a"}).status == 424


def test_rerank(reranker):
    order = np.argsort(-(logits := reranker.logits("why", TEXTS))).tolist()
    ranks = reranker.post("/rerank", query="why", texts=TEXTS)
    assert [(each["index"], "text" in each) for each in ranks] == [(index, False) for index in order]
    close([each["score"] for each in ranks], expit(logits[order]))
    ranks = reranker.post("/", query="why", texts=TEXTS, raw_scores=True, return_text=True)
    assert [each["text"] for each in ranks] == [TEXTS[index] for index in order]
    close([each["score"] for each in ranks], logits[order])
    close(reranker.post("/predict", inputs=["why", TEXTS[0]])[0]["score"], expit(logits[0]))
    assert reranker.send("/predict", {"inputs": "alone"}).status == 422
    assert reranker.send("/rerank", {"query": "a" * 5000, "texts": ["b"] * 1000}).status == 413


def test_cohere_rerank(reranker):
    order = np.argsort(-(logits := reranker.logits("why", TEXTS)))[:2].tolist()
    results = reranker.post("/v2/rerank", model="any", query="why", documents=TEXTS, top_n=2)["results"]
    assert [each["index"] for each in results] == order
    close([each["relevance_score"] for each in results], expit(logits[order]))
    results = reranker.post("/v2/rerank", query="why", documents=["é ferry", "a"], max_tokens_per_doc=3)["results"]
    close([each["relevance_score"] for each in results], np.sort(expit(reranker.logits("why", ["é fe", "a"])))[::-1])
    refused = reranker.send("/v2/rerank", {"query": "why", "documents": []})
    assert (refused.status, refused.content["message"]) == (400, "the request has no texts")


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_predict_labels(activation, tmp_path):
    labels = ("bad", "good", "so-so")
    path = with_task(tmp_path, Task.LABEL, 3, labels=labels, activation=activation)
    with in_thread(path) as client, TextModel(path) as own:
        wanted = own.run(["a", ("b", "c")])
        found = client.post("/predict", inputs=[["a"], ["b", "c"]])
        for classes, answer in zip(found, wanted, strict=True):
            assert [each["label"] for each in classes] == sorted(labels, key=answer["scores"].get, reverse=True)
            assert {each["label"]: each["score"] for each in classes} == pytest.approx(answer["scores"], abs=1e-5)
        assert [client.post("/predict", inputs=each) for each in ("a", ["b", "c"])] == found
        logits = [each["score"] for each in client.post("/predict", inputs="a", raw_scores=True)]
        close({"softmax": softmax, "sigmoid": expit}[activation](logits), [each["score"] for each in found[0]])
        assert InferenceClient(client.url, api_key="none").text_classification("a").label == wanted[0]["label"]
        assert client.send("/info").content["model_type"]["classifier"]["label2id"]["good"] == 1
        bad = (["a", "b", "c"], [[]], ["a", ["b"]], [])
        assert [client.send("/predict", {"inputs": each}).status for each in bad] == [422, 422, 422, 400]


def test_predict_entities(tmp_path):
    path = with_task(tmp_path, Task.ENTITIES, 3, labels=("O", "B-LOC", "I-LOC"))
    with in_thread(path) as client, TextModel(path) as own:
        assert client.post("/predict", inputs=[[text] for text in TEXTS]) == (wanted := own.run(TEXTS))
        assert wanted[0]["entities"]


@pytest.mark.parametrize("side", ["right", "left"])
def test_pairs_of_long_texts_keep_the_librarys_tokens_in_little_memory(side):
    draw, ours, library = random.Random(0), SharedTokenizer(letter_tokenizer()), letter_tokenizer()
    for longest in (12, 13):
        library.enable_truncation(longest, direction=side)
        sizes = [0, 3, 5, 7, 12, 13, 14, 15, 16, 40, 41]
        texts = [" ".join(draw.choices("abcdef", k=size)) for size in sizes]
        pairs = [(first, second) for first in texts for second in texts] + [(text,) for text in texts]
        for pair, found in zip(pairs, ours.encode(pairs, longest, route=Route("", truncation_side=side)), strict=True):
            wanted = library.encode(*pair)
            assert (found.ids, found.type_ids, found.offsets) == (wanted.ids, wanted.type_ids, wanted.offsets)
            assert bool(found.overflowing) == bool(wanted.overflowing)
    assert len(ours.encode([("a " * 300, "b " * 300)], 12)[0].overflowing) < 50
