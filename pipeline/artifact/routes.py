"""The rules by which sentence-transformers' settings decide what happens to a query, a document or any other text.

The settings come from the objects that the library loaded or, for another exporter's file, from its folder.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pipeline.artifact.record import DOCUMENT, QUERY, Expansion, Route, parsed
from pipeline.plugins.errors import BertfuseError

_PROMPTS_TRIED = {QUERY: [QUERY], DOCUMENT: [DOCUMENT, "passage", "corpus"]}
_PASSED_ON = ("max_length", "add_special_tokens", "split_special_tokens")  # from processing_kwargs, as they are


def prompt_of(name: str, prompts: Mapping[str, str], default_prompt_name: str | None) -> str:
    tried = [*_PROMPTS_TRIED.get(name, [name]), default_prompt_name]
    return next((prompts[key] for key in tried if key and key in prompts), "")


def with_transformer(
    route: Route, name: str, settings: Mapping[str, Any], expansion_id: Callable[[str | None], int]
) -> Route:
    """`route` has the tokenizer's own settings, and `settings` are those of the Transformer module."""
    if "message" in (settings.get("modality_config") or {}) and not route.template:
        raise BertfuseError("its tokenizer has a chat_template, which only `bertfuse export` of its folder carries")
    processing = settings.get("processing_kwargs") or {}
    options = {**processing.get("text", {}), **processing.get("common", {})}
    length = settings.get(f"{name}_length") if name in (QUERY, DOCUMENT) else None
    if name == QUERY and (expansion := settings.get("query_expansion")):
        filler = Expansion(expansion["length"], expansion_id(expansion.get("token")), bool(expansion.get("attend")))
        route, length = replace(route, expansion=filler), length and max(length, filler.length)
        options |= {"max_length": filler.length} if expansion["strategy"] == "fixed" else {}
    changes = {"max_length": length or route.max_length}
    changes |= {key: options[key] for key in _PASSED_ON if options.get(key) is not None}
    if (truncation := options.get("truncation", True)) in (False, "do_not_truncate"):
        changes["max_length"] = None
    elif isinstance(truncation, str):
        changes["truncation"] = truncation
    if options.get("return_token_type_ids") is not None:
        changes["token_types"] = options["return_token_type_ids"]
    checked = parsed(Route, {"output": route.output, **changes})
    return replace(route, **{key: getattr(checked, key) for key in changes})


def with_mask(route: Route, name: str, settings: Mapping[str, Any], id_of: Callable[[str], int | None]) -> Route:
    """`settings` are those of a MultiVectorMask module. `id_of` gives None for a word that is not a token."""
    skipping = settings.get("skiplist_tasks")
    skips = (name or DOCUMENT) in ([DOCUMENT] if skipping is None else skipping)
    ids = map(id_of, settings.get("skiplist_words") or []) if skips else []
    kept = () if name == QUERY else tuple(settings.get("keep_only_token_ids") or ())
    return replace(route, skipped_ids=tuple(each for each in ids if each is not None), kept_ids=kept)
