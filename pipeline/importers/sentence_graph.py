"""The part of a sentence-transformers model that becomes the graph."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from sentence_transformers.base.modules import Router
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask
from sentence_transformers.sentence_transformer.modules import Pooling
from sentence_transformers.sparse_encoder.modules import SparseAutoEncoder, SpladePooling

from pipeline.artifact.record import DEFAULT, DOCUMENT, POOLING_MASK, QUERY
from pipeline.importers import causal

Chain = tuple[Any, ...]  # the modules that one kind of text passes through
Features = dict[str, Any]


def _chain(modules: Iterable[Any], task: str | None) -> Chain:
    chain: list[Any] = []
    for module in modules:
        routed = isinstance(module, Router) and module.sub_modules[module._resolve_route(task=task, modality="text")]
        chain += _chain(routed, task) if routed else [module]
    return tuple(chain)


def route_names(model: Any) -> list[str]:
    routers = [module for module in model.modules() if isinstance(module, Router)]
    return [name for router in routers for name in (*router.sub_modules, *(task for task, _ in router.route_mappings))]


def chains_of(model: Any, has_queries: bool) -> dict[str, Chain]:
    """By the name of each route that the library would take for a text."""
    chains = {}
    for name in dict.fromkeys([DEFAULT, *[QUERY, DOCUMENT] * has_queries, *filter(None, route_names(model))]):
        with contextlib.suppress(ValueError):
            chains[name] = _chain(model, name or None)
    return chains


def leaves_out_prompt(module: Any) -> bool:
    return isinstance(module, Pooling) and not module.include_prompt


def scores_words(chain: Chain) -> bool:
    """Whether it is a language model whose score is read from its next word, such as yes or no."""
    return len(chain) == 2 and isinstance(chain[1], LogitScore)


def _splade(module: SpladePooling, logits: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """The library's loop over chunks would fix the length. Its activation only rises, so the maximum can come first."""

    def activated(x: torch.Tensor) -> torch.Tensor:
        x = x.relu().log1p()
        return x.log1p() if module.activation_function == "log1p_relu" else x

    if module.pooling_strategy == "max":
        return activated(logits.masked_fill(mask.unsqueeze(-1) == 0, -torch.inf).amax(1))
    return (activated(logits) * mask.unsqueeze(-1)).sum(1)


def _applied(module: Any, features: Features, pooling_mask: torch.Tensor | None) -> Features:
    """The text record does what is left out here: it drops tokens, and keeps the largest values."""
    if isinstance(module, MultiVectorMask):
        return features
    if isinstance(module, SpladePooling):
        return features | {
            "sentence_embedding": _splade(module, features["token_embeddings"], features["attention_mask"])
        }
    if isinstance(module, SparseAutoEncoder):
        latents = module.encode_pre_act(module.prepare(features["sentence_embedding"])[0])
        return features | {"sentence_embedding": latents.relu()}
    if leaves_out_prompt(module):  # the library works this mask out from a number, which a trace would fix
        module._exclude_prompt_from_mask = lambda *_: pooling_mask
        return module(features | {"prompt_length": 1})
    return module(dict(features))


def run(chains: Mapping[str, Chain], feature: str, inputs: Features) -> list[torch.Tensor]:
    """This feature at the end of each chain. The modules that chains start with in common run once."""
    pooling_mask, results = inputs.pop(POOLING_MASK, None), []
    after: dict[Chain, Features] = {(): inputs}
    for chain in chains.values():
        if scores_words(chain):
            results.append(causal.scores(chain[0], inputs))
            continue
        for count, module in enumerate(chain, 1):
            if chain[:count] not in after:
                after[chain[:count]] = _applied(module, after[chain[: count - 1]], pooling_mask)
        result = after[chain][feature]
        results.append(result if result.ndim > 1 else result.unsqueeze(1))
    return results
