"""The requests' fields and defaults. Other fields are ignored, as text-embeddings-inference ignores them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Positive = Annotated[int, Meta(ge=1, le=1 << 31)]
Inputs = str | list[str | int | list[int]]  # a text, texts, one text's token ids, or several texts' ids


class Truncation(Struct, kw_only=True):
    truncate: bool | None = None  # only False refuses a long text
    truncation_direction: Literal["Left", "Right", "left", "right"] | None = None


class Prompted(Truncation, kw_only=True):
    prompt_name: str | None = None


class Encode(Prompted, kw_only=True):
    inputs: Inputs


class Embed(Encode, kw_only=True):
    normalize: bool = True
    dimensions: Positive | None = None


class Sentences(Struct):
    source_sentence: str
    sentences: list[str]


class Similarity(Struct):
    inputs: Sentences
    parameters: Prompted | None = None


class Predict(Truncation, kw_only=True):
    inputs: str | list[str | list[str]]  # a text, a pair, or a list of those, each in a list
    raw_scores: bool = False


class Rerank(Truncation, kw_only=True):
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False


class OpenAIEmbeddings(Prompted, kw_only=True):
    input: Inputs
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Positive | None = None


class CohereRerank(Struct):
    query: str
    documents: list[str]
    top_n: Positive | None = None
    max_tokens_per_doc: Positive | None = None
