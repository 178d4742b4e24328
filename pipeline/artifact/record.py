"""The text record: how texts become a model's inputs, and its outputs become answers.

It is JSON in the graph's metadata, so every file that holds the graph holds it too.
"""

import base64
import enum
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, is_dataclass
from functools import cached_property
from typing import Any, Literal, get_args, get_origin, get_type_hints

import numpy as np

from pipeline.artifact import tokenizer
from pipeline.passes.fusion import TEXT_RECORD
from pipeline.passes.ir.model import Model
from pipeline.plugins.errors import BertfuseError, require_format

FORMAT = 1
KEY = TEXT_RECORD
LABELS, MULTI_LABEL = "bertfuse.labels", "bertfuse.multi_label"  # all that 0.4.0 stored in its place
DEFAULT, QUERY, DOCUMENT = "", "query", "document"  # the routes of encode, encode_query and encode_document
POOLING_MASK = "pooling_mask"  # an input of models that leave the prompt out of pooling
PROMPT_SLOT, TEXT_SLOTS = "\U0010fff0", "\U0010fff1\U0010fff2"  # characters for private use, in a Template
_MOST_REPEATS = 8  # of one slot

# PyTorch's class names, in lower case.
Activation = Literal["identity", "sigmoid", "softmax", "tanh", "relu", "gelu", "silu", "softplus", "logsigmoid"]
Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class Task(enum.Enum):
    EMBEDDING = "sentence embedding"
    SPARSE = "sparse embedding"
    MULTI_VECTOR = "multi-vector embedding"
    SCORE = "scoring"
    LABEL = "sequence classification"
    ENTITIES = "token classification"
    SPAN = "question answering"

    @cached_property
    def texts_taken(self) -> int | None:
        """None is either one text or a pair."""
        return {Task.SCORE: None, Task.LABEL: None, Task.SPAN: 2}.get(self, 1)


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    data: str = field(repr=False)  # little-endian FP32, in base64

    @staticmethod
    def of(values: np.ndarray) -> "Weight":
        return Weight(values.shape, base64.b64encode(values.astype("<f4").tobytes()).decode())

    @cached_property
    def values(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.data), "<f4").reshape(self.shape)


@dataclass(frozen=True)
class Module:
    """A sentence-transformers module that the graph lacks, so the host runs it."""

    kind: Literal["Pooling", "SpladePooling", "Dense", "LayerNorm", "Normalize"]
    modes: tuple[Pooling | Literal["sum"], ...] = ()
    include_prompt: bool = True
    activation: Activation | Literal["log1p_relu"] = "identity"
    use_residual: bool = False
    weights: Mapping[str, Weight] = field(default_factory=dict)


@dataclass(frozen=True)
class Expansion:
    """ColBERT fills a short query up with mask tokens, and each of them gives a vector too."""

    length: int
    token_id: int
    attend: bool


@dataclass(frozen=True)
class Template:
    """A chat template, rendered once, with a slot for each text."""

    plain: str
    prompted: str  # with a slot for the prompt too
    stripped: str = ""  # the slots whose texts lose the white space around them
    keeps_end: bool = True  # whether the tokens after the last text survive a cut


@dataclass(frozen=True)
class Route:
    """What happens to one kind of text, such as queries."""

    output: str  # of the graph
    prompt: str = ""  # unless the caller chooses another
    max_length: int | None = None  # in tokens
    truncation: Literal["longest_first", "only_first", "only_second"] = "longest_first"
    truncation_side: Literal["right", "left"] = "right"
    add_special_tokens: bool = True
    split_special_tokens: bool = False
    token_types: bool = True  # if not, the second text of a pair has type 0 too
    expansion: Expansion | None = None
    modules: tuple[Module, ...] = ()
    skipped_ids: tuple[int, ...] = ()  # tokens that give no vector
    kept_ids: tuple[int, ...] = ()  # if there are any, only these tokens give one
    max_active_dims: int | None = None
    token_weights: Weight | None = None  # a sparse route with these needs no run of the graph
    template: Template | None = None


@dataclass(frozen=True)
class Record:
    """Each default is what 0.4.0 did, so a new field needs no new format if its default changes nothing."""

    task: Task
    routes: Mapping[str, Route]
    prompts: Mapping[str, str] = field(default_factory=dict)
    positions: int | None = None  # the most tokens that the model takes
    labels: tuple[str, ...] = ()
    activation: Activation = "identity"  # from logits to scores
    needs_pairs: bool = False
    drops_empty_pair: bool = False  # a text with an empty second text counts as alone
    truncate_dim: int | None = None
    similarity: str | None = None  # sentence-transformers' name of the function that compares embeddings

    @property
    def reads_padding(self) -> bool:
        """Whether answers hold outputs at positions where the attention mask is 0."""
        return any(route.expansion and not route.expansion.attend for route in self.routes.values())


@dataclass(frozen=True)
class Refusal:
    """Stands for the record of a model whose tensors are right, but whose answers to texts would not be."""

    refusal: str


def parsed(kind: Any, value: Any, name: str = "the record") -> Any:
    """JSON's value as this type. Raises ValueError or TypeError if it is not one."""
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        kinds = get_type_hints(kind)
        return kind(**{key: parsed(kinds.get(key), each, key) for key, each in value.items()})
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(parsed(arguments[0], each, name) for each in value)
    if origin is Mapping and isinstance(value, dict):
        return {key: parsed(arguments[1], each, name) for key, each in value.items()}
    if type(None) in arguments:
        return None if value is None else parsed(arguments[0], value, name)
    if kind is Task:
        return Task(value)
    choices = [each for part in arguments for each in get_args(part) or [part]]
    if (type(value) is kind and not (kind is int and value < 0)) or (isinstance(value, str) and value in choices):
        return value
    raise ValueError(f"{name} cannot be {value!r:.60}")


def as_json(record: Record | Refusal) -> str:
    return json.dumps({"format": FORMAT, **asdict(record)}, default=lambda task: task.value)


def activation_named(name: str) -> Activation:
    """From a PyTorch class's name, with or without its module."""
    if (found := name.rpartition(".")[2].lower()) not in get_args(Activation):
        raise BertfuseError(f"its activation {name} is not one of {', '.join(get_args(Activation))}")
    return parsed(Activation, found)


def activation_of(problem_type: str | None, labels: int) -> Activation:
    """What transformers' text-classification pipeline applies."""
    if problem_type == "regression":
        return "identity"
    return "sigmoid" if problem_type == "multi_label_classification" or labels == 1 else "softmax"


def default_labels(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))


def task_by_outputs(model: Model) -> Task | None:
    names, shape = [tensor.name for tensor in model.graph.outputs], model.graph.outputs[0].shape or []
    if len(names) == 2 and "start" in names[0] and "end" in names[1]:
        return Task.SPAN
    if len(names) == 1 and len(shape) == 2 and "embedding" in names[0]:
        return Task.EMBEDDING
    if len(names) == 1 and len(shape) in (2, 3) and "logits" in names[0] and isinstance(shape[-1], int):
        return Task.ENTITIES if len(shape) == 3 else Task.SCORE if shape[1] == 1 else Task.LABEL
    return None


def _upgraded(model: Model, tokenizer_files: Mapping[str, str]) -> Record | None:
    """The record that 0.4.0 followed without storing it."""
    if (task := task_by_outputs(model)) is None:
        return None
    output = model.graph.outputs[0]
    routes = {DEFAULT: Route(output.name, max_length=tokenizer.limit(tokenizer_files))}
    if task in (Task.SPAN, Task.EMBEDDING):
        return Record(task, routes)
    labels = parsed(tuple[str, ...], json.loads(model.metadata.get(LABELS, "[]")), "labels")
    activation: Activation = "sigmoid" if task is Task.SCORE or MULTI_LABEL in model.metadata else "softmax"
    return Record(task, routes, labels=labels or default_labels(output.shape[-1]), activation=activation)


def _require_fit(record: Record, model: Model) -> None:
    shapes = {tensor.name: tensor.shape or [None] for tensor in model.graph.outputs}
    if not record.routes:
        raise ValueError("it has no route")
    for route in record.routes.values():
        if route.output not in shapes:
            raise ValueError(f"the graph has no output '{route.output}'")
        labelled, width = record.task in (Task.LABEL, Task.ENTITIES) and not route.modules, shapes[route.output][-1]
        if labelled and isinstance(width, int) and width != len(record.labels):
            raise ValueError(f"there are {len(record.labels)} labels for {width} logits")
        if route.template and record.task in (Task.ENTITIES, Task.SPAN):
            raise ValueError(f"{record.task.value} takes no chat template")
        chats = (route.template.plain, route.template.prompted) if route.template else ()
        if any(chat.count(slot) > _MOST_REPEATS for chat in chats for slot in PROMPT_SLOT + TEXT_SLOTS):
            raise ValueError(f"its chat template holds a text more than {_MOST_REPEATS} times")
        weights = [route.token_weights, *(each for module in route.modules for each in module.weights.values())]
        if not all(np.isfinite(each.values).all() for each in weights if each):
            raise ValueError("a weight is not finite")


def read(model: Model, tokenizer_files: Mapping[str, str]) -> Record | Refusal:
    try:
        if KEY in model.metadata:
            fields = dict(json.loads(model.metadata[KEY]))
            require_format("the model's text record", fields.pop("format"), FORMAT)
            record = parsed(Refusal if "refusal" in fields else Record, fields)
        else:
            record = _upgraded(model, tokenizer_files)
        if isinstance(record, Record):
            _require_fit(record, model)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise BertfuseError(f"the model's text record is damaged ({error}): export it again") from error
    return record or Refusal(
        f"the outputs {[tensor.name for tensor in model.graph.outputs]} are no answer to a text: export the model "
        "with a task head, or with --task sentence-embedding or sparse-embedding"
    )


def reads_padding(model: Model) -> bool:
    return KEY in model.metadata and isinstance(record := read(model, {}), Record) and record.reads_padding
