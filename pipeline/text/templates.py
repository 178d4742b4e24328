"""Puts texts into a model's chat template, as sentence-transformers does."""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pipeline.artifact.record import PROMPT_SLOT, TEXT_SLOTS, Template
from pipeline.text.token_ids import TokenIds

if TYPE_CHECKING:
    from tokenizers import Encoding


def filled(template: Template, prompt: str, texts: Sequence[str]) -> str:
    """In one pass, so nothing in a text is read as part of the template."""
    parts = zip(PROMPT_SLOT + TEXT_SLOTS, (prompt, *texts), strict=False)
    by_slot = {ord(slot): part.strip() if slot in template.stripped else part for slot, part in parts}
    return (template.prompted if prompt else template.plain).translate(by_slot)


def with_end_restored(
    template: Template, prompt: str, encodings: list["Encoding"], longest: int, ids_of: Callable[[str], list[int]]
) -> list[Any]:
    """A cut text still ends as the template does, since the answer is read from its last token."""
    if not template.keeps_end or all(len(encoding) < longest for encoding in encodings):
        return encodings
    one, other = (ids_of(filled(template, prompt, (text, text))) for text in ("a", "1 2 3"))
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one[::-1], other[::-1], strict=False))
    end = [token for token, _ in shared][:longest][::-1]
    return [TokenIds(each.ids[: longest - len(end)] + end) if len(each) == longest else each for each in encodings]
