"""The calls that code written for sentence-transformers or LangChain makes, in terms of TextModel's own."""

import asyncio
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.artifact.record import DOCUMENT, QUERY, Task
from pipeline.plugins.errors import BertfuseError
from pipeline.text.modules import ACTIVATIONS, normalized
from pipeline.text.processor import Processor, Request
from pipeline.text.tasks import Answer

_DEFAULT_SIMILARITY = {Task.EMBEDDING: "cosine", Task.SPARSE: "dot", Task.MULTI_VECTOR: "maxsim"}
_ENGINES_CHOICE = {"batch_size", "show_progress_bar", "device", "pool", "chunk_size"}  # they change no answer
_ONLY = {"precision": ("float32", None), "output_value": ("sentence_embedding",)}


def introduce_to_langchain(kind: type) -> None:
    """Some vector stores ask whether the model is an Embeddings. We do not import LangChain to inherit from it."""
    if embeddings := sys.modules.get("langchain_core.embeddings"):
        embeddings.Embeddings.register(kind)


def _require_harmless(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _ENGINES_CHOICE and value not in _ONLY.get(name, ()):
            raise BertfuseError(f"TextModel does not take {name}={value!r:.60}")


def _torch(use: str) -> Any:
    try:
        import torch
    except ImportError as error:
        raise BertfuseError(f"{use} needs PyTorch, which is not installed") from error
    return torch


def _converted(values: Any, to_numpy: bool, to_tensor: bool, device: Any) -> Any:
    """An array, a sparse array or a list of arrays, in the form that was asked for."""
    if to_numpy and not to_tensor:
        return values
    torch = _torch("a result as tensors")
    if isinstance(values, list):
        return [torch.from_numpy(each).to(device) for each in values]
    if isinstance(values, np.ndarray):
        tensor = torch.from_numpy(values)
    else:
        places = torch.from_numpy(np.stack(values.tocoo().coords))
        tensor = torch.sparse_coo_tensor(places, values.data, values.shape, check_invariants=True).coalesce()
    return tensor.to(device) if to_tensor else list(tensor.to(device))


class LibraryCalls(ABC):
    task: Task
    prompts: dict[str, str]
    _processor: Processor
    _widths: dict[str, int]  # of the graph's outputs, as far as they are known

    @abstractmethod
    def _answers(self, texts: Iterable[Any], request: Request) -> list[Answer]: ...

    @abstractmethod
    def _table(self, texts: Iterable[Any], request: Request) -> np.ndarray: ...

    def _require_task(self, call: str, *tasks: Task) -> None:
        if self.task not in tasks:
            raise BertfuseError(f"this is a {self.task.value} model, which has no {call}(): use run()")

    def _request(self, route: str | None, prompt_name: str | None, prompt: str | None) -> Request:
        """Here a prompt's name chooses only the prompt, as in the library."""
        if prompt is None and prompt_name is not None:
            prompt = self._processor.request(prompt_name).prompt
        return self._processor.request(route, prompt)

    def _sparse_width(self, request: Request) -> int:
        if weights := request.route.token_weights:
            return weights.shape[0]
        if (output := request.route.output) not in self._widths:  # exports need not declare it
            self._widths[output] = self._table([""], request).shape[1]
        return self._widths[output]

    def _sparse(self, texts: Iterable[str], request: Request, normalize: bool) -> Any:
        from scipy.sparse import csr_array

        answers = self._answers(texts, request)
        values = [normalized(each["values"]) if normalize else each["values"] for each in answers]
        starts = np.cumsum([0, *map(len, values)])
        indices = np.concatenate([np.empty(0, int), *(each["indices"] for each in answers)])
        data = np.concatenate([np.empty(0, np.float32), *values])
        return csr_array((data, indices, starts), shape=(len(answers), self._sparse_width(request)))

    def encode(
        self,
        inputs: str | Iterable[str] | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        *,
        sentences: str | Iterable[str] | None = None,  # the older name of `inputs`
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        max_active_dims: int | None = None,
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        task: str | None = None,
        **options: Any,
    ) -> Any:
        """Dense vectors as an array, sparse ones as a SciPy array, and each text's token vectors in a list."""
        self._require_task("encode", *_DEFAULT_SIMILARITY)
        _require_harmless(options)
        inputs, request = sentences if inputs is None else inputs, self._request(task, prompt_name, prompt)
        for name, size in (("truncate_dim", truncate_dim), ("max_active_dims", max_active_dims)):
            if size is not None and (not isinstance(size, int | np.integer) or size < 1):
                raise BertfuseError(f"{name} takes a positive whole number, not {size!r}")
        if truncate_dim:
            request = replace(request, truncate_dim=truncate_dim)
        if max_active_dims:
            request = replace(request, route=replace(request.route, max_active_dims=max_active_dims))
        texts: Any = [inputs] if isinstance(inputs, str) else inputs
        vectors: Any
        if self.task is Task.EMBEDDING:
            vectors = self._table(texts, request).astype(np.float32, copy=False)
            vectors = normalized(vectors) if normalize_embeddings else vectors
        elif self.task is Task.SPARSE:
            vectors = self._sparse(texts, request, normalize_embeddings)
        else:
            vectors = [answer["embeddings"] for answer in self._answers(texts, request)]
            vectors = list(map(normalized, vectors)) if normalize_embeddings else vectors
        vectors = _converted(vectors, convert_to_numpy, convert_to_tensor, options.get("device"))
        return vectors[0] if isinstance(inputs, str) else vectors

    def encode_query(self, *arguments: Any, **options: Any) -> Any:
        return self.encode(*arguments, task=QUERY, **options)

    def encode_document(self, *arguments: Any, **options: Any) -> Any:
        return self.encode(*arguments, task=DOCUMENT, **options)

    @property
    def similarity_fn_name(self) -> str:
        self._require_task("similarity", *_DEFAULT_SIMILARITY)
        return self._processor.record.similarity or _DEFAULT_SIMILARITY[self.task]

    def _scores(self, compare: Callable[[str, Any, Any], np.ndarray], first: Any, second: Any) -> Any:
        """A tensor for tensors, and otherwise an array."""
        scores = compare(self.similarity_fn_name, first, second)
        sample = first[0] if isinstance(first, Sequence) and first else first
        return _converted(scores, True, True, sample.device) if hasattr(sample, "to_dense") else scores

    def similarity(self, embeddings1: Any, embeddings2: Any) -> Any:
        from pipeline.text.similarity import all_pairs

        return self._scores(all_pairs, embeddings1, embeddings2)

    def similarity_pairwise(self, embeddings1: Any, embeddings2: Any) -> Any:
        from pipeline.text.similarity import pairwise

        return self._scores(pairwise, embeddings1, embeddings2)

    def predict(
        self,
        inputs: Any = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        *,
        sentences: Any = None,
        activation_fn: Callable[[Any], Any] | None = None,
        apply_softmax: bool | None = False,
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        **options: Any,
    ) -> Any:
        """A score for each pair, or a row of them if the model has several labels. `activation_fn` gets a tensor."""
        self._require_task("predict", Task.SCORE, Task.LABEL)
        _require_harmless(options)
        inputs, record = sentences if inputs is None else inputs, self._processor.record
        inputs = inputs.tolist() if isinstance(inputs, np.ndarray) else inputs
        is_one = isinstance(inputs, tuple | list) and bool(inputs) and isinstance(inputs[0], str)
        if is_one and len(inputs) != 2:
            raise BertfuseError("predict() takes pairs of texts: use run() for single texts")
        logits = self._table([inputs] if is_one else inputs, self._request(None, prompt_name, prompt))
        logits = logits.astype(np.float32, copy=False)
        if activation_fn:
            scores = activation_fn(_torch("activation_fn").from_numpy(logits)).detach().numpy()
        elif record.needs_pairs:
            scores = ACTIVATIONS[record.activation](logits)
        else:  # a transformers classifier, as CrossEncoder would load it
            scores = ACTIVATIONS["sigmoid" if self.task is Task.SCORE else "identity"](logits)
        if self.task is Task.SCORE:
            scores = scores.reshape(-1)
        elif apply_softmax and len(scores):
            scores = ACTIVATIONS["softmax"](scores)
        scores = _converted(scores, convert_to_numpy, convert_to_tensor, options.get("device"))
        return scores[0] if is_one else scores

    def rank(
        self,
        query: str,
        documents: Sequence[str],
        top_k: int | None = None,
        return_documents: bool = False,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """The best first, each with its `corpus_id` and `score`."""
        self._require_task("rank", Task.SCORE)
        if isinstance(documents, str):
            raise BertfuseError("the documents must be a list: put a single text in a list")
        pairs = [(query, document) for document in documents]
        options |= {"convert_to_numpy": True, "convert_to_tensor": False}
        scores = self.predict(pairs, **options)
        return [
            {"corpus_id": index, "score": float(scores[index])}
            | ({"text": pairs[index][1]} if return_documents else {})
            for index in np.argsort(-scores, kind="stable")[:top_k].tolist()
        ]

    def embed_documents(self, texts: Iterable[str]) -> list[list[float]]:
        self._require_task("embed_documents", Task.EMBEDDING)
        return self._table(texts, self._processor.request(DOCUMENT)).tolist()

    def embed_query(self, text: str) -> list[float]:
        self._require_task("embed_query", Task.EMBEDDING)
        return self._table([text], self._processor.request(QUERY))[0].tolist()

    async def aembed_documents(self, texts: Iterable[str]) -> list[list[float]]:
        return await asyncio.to_thread(self.embed_documents, texts)

    async def aembed_query(self, text: str) -> list[float]:
        return await asyncio.to_thread(self.embed_query, text)
