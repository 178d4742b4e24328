"""The routes that take texts. Each turns a request into the model's inputs, and its results into an answer."""

import uuid
from binascii import b2a_base64
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from pipeline.artifact.record import Task
from pipeline.serving import schemas
from pipeline.serving.model import Input, Options, Output, Results, ServedModel
from pipeline.serving.refusals import Reason, Refused
from pipeline.text.modules import ACTIVATIONS, normalized


class Call(Protocol):
    """One request's access to the model."""

    model: ServedModel

    async def ask(self, inputs: Sequence[Input], options: Options, truncate: bool | None = None) -> Results: ...


def _options(body: schemas.Truncation, output: Output, are_ids: bool = False) -> Options:
    direction, prompt_name = body.truncation_direction, getattr(body, "prompt_name", None)
    side: Any = direction and direction.lower()
    return Options(output, prompt_name, side, are_ids)


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise Refused(Reason.BACKEND, "the model's answer is not finite: try building it with --bf16 or --fp32")
    return values


async def _encoded(call: Call, given: schemas.Inputs, body: schemas.Prompted, output: Output) -> Results:
    items: list[Any] = [given] if isinstance(given, str) else given
    if len(kinds := set(map(type, items))) > 1:
        raise Refused(Reason.INVALID, "the inputs must be all texts, or all lists of token ids")
    inputs = [items] if int in kinds else items if list in kinds else [(text,) for text in items]
    if body.prompt_name and kinds & {int, list}:
        raise Refused(Reason.INVALID, "token ids take no prompt: leave out prompt_name, or send the texts")
    return await call.ask(inputs, _options(body, output, str not in kinds), body.truncate)


def _vectors(results: Results, dimensions: int | None, normalize: bool) -> np.ndarray:
    vectors = _finite(results.rows)
    if dimensions and dimensions > vectors.shape[1]:
        raise Refused(Reason.INVALID, f"dimensions is {dimensions}, but the model's embeddings have {vectors.shape[1]}")
    return np.ascontiguousarray(normalized(vectors[:, :dimensions]) if normalize else vectors[:, :dimensions])


async def embed(call: Call, body: schemas.Embed) -> np.ndarray:
    return _vectors(await _encoded(call, body.inputs, body, Output.TABLE), body.dimensions, body.normalize)


async def openai_embeddings(call: Call, body: schemas.OpenAIEmbeddings) -> dict[str, Any]:
    results = await _encoded(call, body.input, body, Output.TABLE)
    vectors: Any = _vectors(results, body.dimensions, normalize=True)
    if body.encoding_format == "base64":
        vectors = [b2a_base64(vector, newline=False).decode() for vector in vectors]
    return {
        "object": "list",
        "data": [{"object": "embedding", "embedding": vector, "index": index} for index, vector in enumerate(vectors)],
        "model": call.model.name,
        "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), sum(results.tokens)),
    }


async def similarity(call: Call, body: schemas.Similarity) -> np.ndarray:
    if not body.inputs.sentences:
        raise Refused(Reason.EMPTY, "the request has no sentences")
    texts: list[Any] = [body.inputs.source_sentence, *body.inputs.sentences]
    vectors = _vectors(await _encoded(call, texts, body.parameters or schemas.Prompted(), Output.TABLE), None, True)
    return vectors[1:] @ vectors[0]


async def embed_sparse(call: Call, body: schemas.Encode) -> list[list[dict[str, Any]]]:
    results = await _encoded(call, body.inputs, body, Output.ANSWERS)
    pairs = (zip(each["indices"].tolist(), _finite(each["values"]).tolist(), strict=True) for each in results.rows)
    return [[{"index": index, "value": value} for index, value in each] for each in pairs]


async def embed_all(call: Call, body: schemas.Encode) -> list[np.ndarray]:
    results = await _encoded(call, body.inputs, body, Output.TOKENS)
    return [np.ascontiguousarray(_finite(vectors), np.float32) for vectors in results.rows]


def _scores(call: Call, results: Results, raw: bool) -> np.ndarray:
    logits = _finite(results.rows).astype(float)
    independent = logits.shape[1] == 1 or call.model.record.activation == "sigmoid"
    return logits if raw else ACTIVATIONS["sigmoid" if independent else "softmax"](logits)


def _best_first(scores: np.ndarray) -> list[tuple[int, float]]:
    return sorted(enumerate(scores.tolist()), key=lambda each: -each[1])


async def rerank(call: Call, body: schemas.Rerank) -> list[dict[str, Any]]:
    results = await call.ask([(body.query, text) for text in body.texts], _options(body, Output.TABLE), body.truncate)
    return [
        {"index": index, **({"text": body.texts[index]} if body.return_text else {}), "score": score}
        for index, score in _best_first(_scores(call, results, body.raw_scores)[:, 0])
    ]


async def cohere_rerank(call: Call, body: schemas.CohereRerank) -> dict[str, Any]:
    most = body.max_tokens_per_doc
    options = Options(document_tokens=most if most and most < call.model.longest else None)
    results = await call.ask([(body.query, text) for text in body.documents], options)
    ranks = _best_first(_scores(call, results, raw=False)[:, 0])[: body.top_n]
    return {
        "id": str(uuid.uuid4()),
        "results": [{"index": index, "relevance_score": score} for index, score in ranks],
        "meta": {"api_version": {"version": "2"}, "tokens": {"input_tokens": sum(results.tokens)}},
    }


async def predict(call: Call, body: schemas.Predict) -> Any:
    record, given = call.model.record, [body.inputs] if isinstance(body.inputs, str) else body.inputs
    is_batch = all(isinstance(each, list) for each in given)
    inputs: list[Any] = [tuple(each) for each in given] if is_batch else [tuple(given)]
    taken = 2 if record.needs_pairs else record.task.texts_taken
    for texts in inputs:
        if len(texts) not in ([taken] if taken else [1, 2]) or not all(isinstance(text, str) for text in texts):
            forms = {1: '"text" or [["text"], ...]', 2: '["text", "pair"] or [["text", "pair"], ...]'}
            wanted = forms[taken] if taken else f"{forms[1]}, or else {forms[2]}"
            raise Refused(Reason.INVALID, f"this model's inputs are {wanted}")
    if record.task in (Task.ENTITIES, Task.SPAN):
        answers = (await call.ask(inputs, _options(body, Output.ANSWERS), body.truncate)).rows
    else:
        scores = _scores(call, await call.ask(inputs, _options(body, Output.TABLE), body.truncate), body.raw_scores)
        labels = record.labels or ("LABEL_0",)
        answers = [[{"score": score, "label": labels[index]} for index, score in _best_first(row)] for row in scores]
    return answers if is_batch else answers[0]


@dataclass(frozen=True)
class Route:
    schema: type
    answer: Callable[[Call, Any], Awaitable[Any]]
    tasks: tuple[Task, ...]


# A model's first route here also answers at /.
ROUTES = {
    "/embed": Route(schemas.Embed, embed, (Task.EMBEDDING,)),
    "/v1/embeddings": Route(schemas.OpenAIEmbeddings, openai_embeddings, (Task.EMBEDDING,)),
    "/embeddings": Route(schemas.OpenAIEmbeddings, openai_embeddings, (Task.EMBEDDING,)),
    "/similarity": Route(schemas.Similarity, similarity, (Task.EMBEDDING,)),
    "/embed_sparse": Route(schemas.Encode, embed_sparse, (Task.SPARSE,)),
    "/embed_all": Route(schemas.Encode, embed_all, (Task.MULTI_VECTOR,)),
    "/rerank": Route(schemas.Rerank, rerank, (Task.SCORE,)),
    "/v2/rerank": Route(schemas.CohereRerank, cohere_rerank, (Task.SCORE,)),
    "/predict": Route(schemas.Predict, predict, (Task.SCORE, Task.LABEL, Task.ENTITIES, Task.SPAN)),
}


def paths_for(model: ServedModel) -> list[str]:
    tasks = {model.record.task, *[Task.MULTI_VECTOR] * model.has_token_vectors}
    return [path for path, route in ROUTES.items() if tasks.intersection(route.tasks)]
