"""A model of sentence-transformers: dense, sparse or multi-vector embeddings, or a cross-encoder."""

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sentence_transformers
import torch
from sentence_transformers.base.modules import Transformer
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask
from sentence_transformers.multi_vector_encoder.modules.token_pooling import BaseTokenPooling
from sentence_transformers.sparse_encoder.modules import SparseAutoEncoder, SparseStaticEmbedding

from pipeline.artifact import record, routes
from pipeline.artifact.record import DOCUMENT, POOLING_MASK, QUERY, Record, Route, Task, Weight
from pipeline.importers import causal, heads, loaded, sentence_graph
from pipeline.importers.loaded import Library, Loaded, Text, Traceable
from pipeline.importers.sentence_graph import Chain
from pipeline.importers.sources import Source, encoder_config, no_weights
from pipeline.plugins.errors import BertfuseError
from pipeline.text.tasks import Answer


@dataclass(frozen=True)
class _Kind:
    class_name: str
    task: Task
    feature: str  # the library's name for the result
    output: str  # ours


KINDS = {
    "sentence-embedding": _Kind("SentenceTransformer", Task.EMBEDDING, "sentence_embedding", "sentence_embedding"),
    "sparse-embedding": _Kind("SparseEncoder", Task.SPARSE, "sentence_embedding", "sparse_embedding"),
    "multi-vector-embedding": _Kind("MultiVectorEncoder", Task.MULTI_VECTOR, "token_embeddings", "token_embeddings"),
    "cross-encoder": _Kind("CrossEncoder", Task.SCORE, "scores", "logits"),
}
_OWN_MODULES = ("sentence_transformers.", "pylate.models.Dense.Dense")  # the library has its own class for PyLate's
_DEEPEST_ROUTER = 4


def _encoders(source: Source, listed: list[tuple[str, str]], depth: int = 0) -> Iterator[Source]:
    """Where the Transformer modules lie. No module may name other code or another folder."""
    for kind, path in listed:
        if not kind.startswith(_OWN_MODULES):
            raise source.needs_code()
        place = source.inside(path)
        if kind.endswith("Transformer"):
            yield place
        elif kind.endswith((".Router", ".Asym")):
            if depth == _DEEPEST_ROUTER:
                raise BertfuseError(f"'{source.name}' has routers more than {depth} deep, which is the limit")
            types = (place.json("router_config.json") or place.json("config.json"))["types"]
            yield from _encoders(place, [(kind, path) for path, kind in types.items()], depth + 1)


def _load_twice(source: Source, task: str) -> tuple[Any, Any]:
    """One to trace, and one left as the library made it. Weights that differ were missing, and drawn at random."""

    def load() -> Any:
        options = {"attn_implementation": "eager", "dtype": torch.float32}
        make = getattr(sentence_transformers, KINDS[task].class_name)
        return make(source.name, device="cpu", trust_remote_code=False, model_kwargs=options).eval()

    model, original = (source.attempt("modules", load) for _ in range(2))
    encoders = [(name, each) for name, each in model.named_modules() if isinstance(each, Transformer)]
    unused = tuple(
        f"{name}.{each_name}."
        for name, each in encoders
        if each.transformer_task == "feature-extraction" and "pooler_output" not in str(each.modality_config)
        for each_name, _ in each.named_modules()
        if each_name.endswith(".pooler")
    )
    weights = zip(model.named_parameters(), original.parameters(), strict=True)
    drawn = [name for (name, a), b in weights if not name.startswith(unused) and not a.allclose(b, 0, 0, True)]
    if drawn:
        raise no_weights(source, drawn, task)
    return model, original


def _require_carried(chains: dict[str, Chain]) -> None:
    for first, *others in chains.values():
        if not isinstance(first, Transformer | SparseStaticEmbedding):
            raise BertfuseError(f"it reads text with a {type(first).__name__} module, not with a Transformer")
        if isinstance(first, SparseStaticEmbedding) and others:
            raise BertfuseError(f"it has a {type(others[0]).__name__} module after a SparseStaticEmbedding")
        if pooling := next((module for module in others if isinstance(module, BaseTokenPooling)), None):
            raise BertfuseError(f"its {type(pooling).__name__} module is not supported")
    if not any(isinstance(chain[0], Transformer) for chain in chains.values()):
        raise BertfuseError("it has no Transformer module for text")
    tokenizers = [chain[0].tokenizer for chain in chains.values()]
    if len(set(tokenizers)) > 1 and all(map(loaded.is_fast, tokenizers)):
        described = [
            json.loads(each.backend_tokenizer.to_str()) | {"truncation": 0, "padding": 0} for each in tokenizers
        ]
        if any(each != described[0] for each in described):
            raise BertfuseError("its routes have different tokenizers")


def _route(model: Any, name: str, chain: Chain, output: str) -> Route:
    first, tokenizer = chain[0], chain[0].tokenizer

    def id_of(word: str) -> int | None:
        found = tokenizer.convert_tokens_to_ids(word)
        return None if found == tokenizer.unk_token_id and word != tokenizer.unk_token else found

    def expansion_id(token: str | None) -> int:
        return tokenizer.convert_tokens_to_ids(token or tokenizer.mask_token or tokenizer.eos_token)

    route = loaded.plain_route(output, tokenizer)
    most = [getattr(model, "max_active_dims", None), *(each.k for each in chain if isinstance(each, SparseAutoEncoder))]
    prompt = routes.prompt_of(name, model.prompts, model.default_prompt_name)
    route = replace(route, prompt=prompt, max_active_dims=next(filter(None, most), None))
    if isinstance(first, SparseStaticEmbedding):
        return replace(route, add_special_tokens=False, token_weights=Weight.of(first.weight.detach().numpy()))
    if template := causal.template_of(first, name, takes_pairs=isinstance(model, sentence_transformers.CrossEncoder)):
        route = replace(route, template=template, add_special_tokens=False)
    route = routes.with_transformer(route, name, first.get_config_dict(), expansion_id)
    for module in chain:
        if isinstance(module, MultiVectorMask):
            route = routes.with_mask(route, name, module.get_config_dict(), id_of)
    return route


def _record(model: Any, task: Task, by_name: dict[str, Route], positions: int) -> Record:
    found = Record(task, by_name, dict(model.prompts), positions, truncate_dim=getattr(model, "truncate_dim", None))
    if task is not Task.SCORE:
        return replace(found, similarity=model.similarity_fn_name)
    named = heads.labels_of(model.config) if getattr(model[0], "module_output_name", "") == "scores" else ()
    labels = named if len(named) == model.num_labels else record.default_labels(model.num_labels)
    activation = record.activation_named(type(model.activation_fn).__name__)
    task = Task.SCORE if len(labels) == 1 else Task.LABEL
    return replace(found, task=task, labels=labels, activation=activation, needs_pairs=True)


def _answer(model: Any, found: Record, text: Text, name: str | None, prompt: str | None) -> Answer:
    options: dict[str, Any] = {"prompt": prompt, "show_progress_bar": False}
    if found.needs_pairs or name not in (QUERY, DOCUMENT):
        options |= {"prompt_name": name if name in model.prompts else None}
        options |= {"task": name} if name in sentence_graph.route_names(model) and name else {}
    if found.needs_pairs:
        (scores,) = model.predict([text], **options).tolist()
        return (
            {"score": scores} if found.task is Task.SCORE else {"scores": dict(zip(found.labels, scores, strict=True))}
        )
    (result,) = getattr(model, f"encode_{name}" if name in (QUERY, DOCUMENT) else "encode")(list(text), **options)
    if found.task is Task.SPARSE:
        vector = result.to_dense().numpy()
        return {"indices": np.flatnonzero(vector), "values": vector[vector != 0]}
    return {"embedding" if found.task is Task.EMBEDDING else "embeddings": np.asarray(result)}


def _library(model: Any, found: Record, positions: int) -> Library:
    """The library fails on a text that is within its own limit but past the model's. We cut it at the model's."""
    for module in model.modules():
        if isinstance(module, Transformer | SparseStaticEmbedding):
            module.tokenizer.model_max_length = min(module.tokenizer.model_max_length, positions)

    def token_ids(text: Text, name: str | None, prompt: str) -> list[int]:
        task = name if name in found.routes else None
        return model.preprocess([text if len(text) > 1 else text[0]], prompt=prompt, task=task)["input_ids"][0].tolist()

    return Library("sentence-transformers", functools.partial(_answer, model, found), token_ids)


def _described(model: Any, original: Any, task: str, has_tokenizer: bool) -> Loaded:
    kind = KINDS[task]
    chains = sentence_graph.chains_of(model, has_queries=kind.task is not Task.SCORE)
    _require_carried(chains)
    outputs: dict[Chain, str] = {}  # routes with the same modules share one
    for name, chain in chains.items():
        if isinstance(chain[0], Transformer):
            outputs.setdefault(chain, f"{name}_{kind.output}" if outputs else kind.output)
    for chain in filter(sentence_graph.scores_words, outputs):
        causal.keep_scored_rows(*chain)
    first = next(iter(outputs))[0]
    tokenizer, positions = (
        first.tokenizer if has_tokenizer else None,
        min(loaded.positions_of(c[0].model) for c in outputs),
    )
    inputs = loaded.inputs_of(first.config, tokenizer)
    inputs += [POOLING_MASK] * any(sentence_graph.leaves_out_prompt(each) for chain in outputs for each in chain)
    call = functools.partial(sentence_graph.run, {name: chain for chain, name in outputs.items()}, kind.feature)
    module = Traceable(model, inputs, list(outputs.values()), call)
    if tokenizer is not None and not loaded.is_fast(tokenizer):
        return Loaded(module, task, positions, {}, loaded.no_fast_form(tokenizer))
    by_name = {name: _route(model, name, chain, outputs.get(chain, kind.output)) for name, chain in chains.items()}
    found, files = _record(model, kind.task, by_name, positions), loaded.tokenizer_files(tokenizer)
    return Loaded(module, task, positions, files, found, _library(original, found, positions) if files else None)


def load(source: Source, task: str) -> Loaded:
    def encoders() -> list[Source]:
        listed = [(str(each["type"]), str(each["path"])) for each in source.json("modules.json")]
        return list(_encoders(source, listed)) if listed else [source]

    places = source.attempt("modules", encoders)
    for place in places:
        encoder_config(place)
    model, original = _load_twice(source, task)
    loaded.merge_adapters(model)
    try:
        return _described(model, original, task, any(place.has_tokenizer for place in places))
    except (BertfuseError, ValueError) as error:
        raise BertfuseError(f"'{source.name}' cannot be exported, as {error}") from error
