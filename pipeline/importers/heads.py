"""A model of transformers: an encoder alone, or with the head of a pipeline."""

import copy
import functools
from dataclasses import asdict
from typing import Any

import torch
import transformers

from pipeline.artifact.record import DEFAULT, Record, Refusal, Task, activation_of
from pipeline.importers import loaded
from pipeline.importers.loaded import Library, Loaded, Text, Traceable
from pipeline.importers.sources import Source, no_weights
from pipeline.plugins.errors import BertfuseError
from pipeline.text import squad
from pipeline.text.tasks import Answer

# For each task: the end of its architectures' names, and its outputs.
HEADS = {
    "sequence-classification": ("ForSequenceClassification", ["logits"]),
    "token-classification": ("ForTokenClassification", ["logits"]),
    "question-answering": ("ForQuestionAnswering", ["start_logits", "end_logits"]),
    "hidden-states": ("", ["last_hidden_state", "pooler_output"]),
}


def _adapter_weights(source: Source) -> dict[str, torch.Tensor]:
    """By the names that they have in the base model."""
    from peft import load_peft_weights

    weights = source.attempt("adapter", lambda: load_peft_weights(source.name, device="cpu"))
    return {name.removeprefix("base_model.model."): values for name, values in weights.items()}


def _model(source: Source, config: Any, task: str) -> tuple[Any, list[str]]:
    (ending, outputs), base = HEADS[task], source.base
    adapted = _adapter_weights(source) if base != source else {}
    for name in adapted.keys() & {"classifier.weight", "classifier.out_proj.weight"}:
        config.num_labels = len(adapted[name])  # an adapter's folder need not say
    if hasattr(config, "use_cache"):
        config.use_cache = False
    options = {"trust_remote_code": False, "weights_only": True, "dtype": torch.float32, "output_loading_info": True}
    load = functools.partial(getattr(transformers, f"AutoModel{ending}").from_pretrained, base.name, config=config)
    model, info = base.attempt(
        "weights", lambda: load(attn_implementation="eager", ignore_mismatched_sizes=bool(adapted), **options)
    )
    missing = sorted({*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])} - adapted.keys())
    if task == "hidden-states" and (getattr(model, "pooler", None) is None or any("pooler" in key for key in missing)):
        outputs, missing = outputs[:1], [key for key in missing if "pooler" not in key]
    if missing:
        raise no_weights(source, missing, task)
    if task == "sequence-classification" and hasattr(model, "score") and config.pad_token_id is None:
        raise BertfuseError(f"'{source.name}' scores the last token that is not padding, but has no pad_token_id")
    if adapted:
        from peft import PeftModel

        model = source.attempt("adapter", lambda: PeftModel.from_pretrained(model, source.name)).get_base_model()
    return model.eval(), outputs


def _record(model: Any, tokenizer: Any, task: str) -> Record | Refusal | None:
    if task == "hidden-states":
        return None
    if tokenizer is not None and not loaded.is_fast(tokenizer):
        return loaded.no_fast_form(tokenizer)
    routes, positions = {DEFAULT: loaded.plain_route(HEADS[task][1][0], tokenizer)}, loaded.positions_of(model)
    if task == "question-answering":
        return Record(Task.SPAN, routes, positions=positions)
    labels = labels_of(model.config)
    kind = Task.ENTITIES if task == "token-classification" else Task.SCORE if len(labels) == 1 else Task.LABEL
    activation = activation_of(model.config.problem_type, len(labels))
    return Record(kind, routes, positions=positions, labels=labels, activation=activation, drops_empty_pair=True)


def labels_of(config: Any) -> tuple[str, ...]:
    return tuple(str(label) for _, label in sorted(config.id2label.items()))


def _classes(model: Any, tokenizer: Any, text: Text) -> Answer:
    classify = transformers.pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")
    found = classify(dict(zip(("text", "text_pair"), text, strict=False)), truncation=True, top_k=None)
    if len(found) == 1:
        return {"score": found[0]["score"]}
    order = {label: index for index, label in enumerate(labels_of(model.config))}
    return {"scores": {str(each["label"]): each["score"] for each in found}} if len(order) == len(found) else {}


def _entities(model: Any, tokenizer: Any, text: Text) -> Answer:
    tag = transformers.pipeline("token-classification", model, tokenizer=tokenizer, device="cpu")
    found = tag(text[0], aggregation_strategy="simple")
    return {
        "entities": [{"label": e["entity_group"], **{key: e[key] for key in ("score", "start", "end")}} for e in found]
    }


def _span(model: Any, tokenizer: Any, text: Text) -> Answer:
    """transformers 5 has no such pipeline, so only the windows and their logits are its own."""
    length, overlap = squad.window_of(tokenizer.model_max_length)
    inputs = tokenizer(
        *text, truncation="only_second", max_length=length, stride=overlap, return_overflowing_tokens=True
    )
    windows = []
    for row, encoding in enumerate(inputs.encodings):
        found = model(**{name: torch.tensor([inputs[name][row]]) for name in tokenizer.model_input_names})
        windows.append((encoding, [found.start_logits[0].numpy(), found.end_logits[0].numpy()]))
    return asdict(squad.best_span(text[1], windows))


def _library(model: Any, tokenizer: Any, task: str) -> Library:
    """Where the tokenizer has no limit, the pipelines fail on a long text. We cut it at the model's."""
    tokenizer.model_max_length = min(tokenizer.model_max_length, loaded.positions_of(model))
    answer = {"sequence-classification": _classes, "token-classification": _entities, "question-answering": _span}[task]
    return Library(
        "transformers",
        lambda text, _, prompt: answer(model, tokenizer, ((prompt or "") + text[0], *text[1:])),
        lambda text, _, prompt: tokenizer(prompt + text[0], *text[1:], truncation=True)["input_ids"],
    )


def load(source: Source, config: Any, task: str) -> Loaded:
    original, outputs = _model(source, config, task)
    model = original if source.base == source else copy.deepcopy(original)
    loaded.merge_adapters(model)
    holder, tokenizer = source if source.has_tokenizer else source.base, None
    if holder.has_tokenizer:
        tokenizer = holder.attempt(
            "tokenizer", lambda: transformers.AutoTokenizer.from_pretrained(holder.name, trust_remote_code=False)
        )

    def call(features: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        results = model(**features, return_dict=True)
        return [results[name] for name in outputs]

    files, record = loaded.tokenizer_files(tokenizer), _record(model, tokenizer, task)
    library = _library(original, tokenizer, task) if files and record else None
    module = Traceable(model, loaded.inputs_of(config, tokenizer), outputs, call)
    return Loaded(module, task, loaded.positions_of(model), files, record, library)
