"""A TextModel as an encoder for MTEB, the embedding benchmark."""

from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.text.model import TextModel


class MtebEncoder:
    def __init__(self, model: TextModel, name: str) -> None:
        """MTEB files its results under `name`, such as "acme/minilm-fp8", and reuses those that it finds there."""
        from mteb.models import ModelMeta

        self._model, self.similarity, self.similarity_pairwise = model, model.similarity, model.similarity_pairwise
        self.mteb_model_meta = ModelMeta.create_empty({"name": name, "similarity_fn_name": model.similarity_fn_name})

    def encode(self, inputs: Iterable[Mapping[str, list[str]]], *, prompt_type: Any = None, **_: Any) -> Any:
        texts = [text for batch in inputs for text in batch["text"]]
        return self._model.encode(texts, task=prompt_type.value if prompt_type else None)
