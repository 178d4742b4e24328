"""Token ids that a caller made, in place of texts."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.plugins.errors import BertfuseError

if TYPE_CHECKING:
    from tokenizers import Encoding


@dataclass(frozen=True)
class TokenIds:
    """The parts of an Encoding that batches read."""

    ids: list[int]

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def type_ids(self) -> list[int]:
        return [0] * len(self.ids)

    @property
    def attention_mask(self) -> list[int]:
        return [1] * len(self.ids)


def checked(rows: list[list[int]], sample: "Encoding", vocabulary: int, longest: int, side: str) -> list[TokenIds]:
    """Cut as texts are. They must have the special tokens around `sample`, which another tokenizer's ids lack."""
    words = [index for index, special in enumerate(sample.special_tokens_mask) if not special]
    opening, closing = (sample.ids[: words[0]], sample.ids[words[-1] + 1 :]) if words else ([], [])
    room, found = longest - len(opening) - len(closing), []
    for ids in rows:
        inner = ids[len(opening) : len(ids) - len(closing)]
        if not ids or min(ids) < 0 or max(ids) >= vocabulary or ids != [*opening, *inner, *closing]:
            raise BertfuseError(
                f"these token ids are not this model's, which are below {vocabulary}, start with {opening} and end "
                f"with {closing}: send the texts instead. LangChain's OpenAIEmbeddings does with "
                "check_embedding_ctx_length=False"
            )
        kept = inner[:room] if side == "right" else inner[max(len(inner) - room, 0) :]
        found.append(TokenIds([*opening, *kept, *closing]))
    return found
