"""Loads a HuggingFace model with its own library, with no remote code and nothing left at random values."""

from typing import Any

from pipeline.console import say
from pipeline.importers import heads
from pipeline.importers.loaded import Loaded
from pipeline.importers.sources import ADAPTER, Source, encoder_config
from pipeline.plugins.errors import BertfuseError

_TASKS_BY_MODEL_TYPE = {
    "SentenceTransformer": "sentence-embedding",
    "SparseEncoder": "sparse-embedding",
    "MultiVectorEncoder": "multi-vector-embedding",
    "ColBERT": "multi-vector-embedding",  # PyLate's
    "CrossEncoder": "cross-encoder",
}
_TASKS_BY_ADAPTER = {
    "SEQ_CLS": "sequence-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
}


def _saved_task(source: Source) -> str | None:
    """The task of a model that sentence-transformers saved, unless only its config tells."""
    if not source.file("modules.json"):
        return None
    saved = source.attempt("modules", lambda: source.json("config_sentence_transformers.json").get("model_type"))
    if saved is not None and str(saved) not in _TASKS_BY_MODEL_TYPE:
        raise BertfuseError(f"'{source.name}' is a {saved} model, not one of {', '.join(_TASKS_BY_MODEL_TYPE)}")
    return _TASKS_BY_MODEL_TYPE.get(saved)


def _task_by_config(source: Source, config: Any) -> str:
    names = config.architectures or [""]
    task = next(task for task, (end, _) in heads.HEADS.items() if any(name.endswith(end) for name in names))
    task = _TASKS_BY_ADAPTER.get(source.json(ADAPTER).get("task_type"), task)
    if "HF_ColBERT" in names:
        return "multi-vector-embedding"
    has_activation = hasattr(config, "sentence_transformers") or hasattr(config, "sbert_ce_default_activation_function")
    if task == "sequence-classification" and has_activation:
        return "cross-encoder"
    if task == "hidden-states" and names[0].endswith("ForCausalLM") and not source.file("modules.json"):
        say(
            f"{source.name} is a language model, and bertfuse generates no text: it will embed texts, as "
            "SentenceTransformer does. If it is a reranker, add --task cross-encoder."
        )
        return "sentence-embedding"
    return "sentence-embedding" if task == "hidden-states" and source.file("modules.json") else task


def load(name: str, task: str) -> Loaded:
    source, config = Source(name), None
    if task == "auto":
        task = _saved_task(source) or task
    if task == "auto" and source.file("modules.json") and not source.file("config.json"):
        task = "sentence-embedding"  # early releases kept the encoder in a folder of its own
    if task == "auto" or task in heads.HEADS:
        config = encoder_config(source)
        task = _task_by_config(source, config) if task == "auto" else task
    if task in heads.HEADS:
        return heads.load(source, config, task)
    from pipeline.importers import sentence  # it takes seconds to import

    return sentence.load(source, task)
