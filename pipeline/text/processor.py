"""Follows a model's text record: from texts to batches of inputs, and from their outputs to answers."""

import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.artifact.loading import Artifact
from pipeline.artifact.record import DEFAULT, DOCUMENT, POOLING_MASK, QUERY, Record, Route, Task
from pipeline.plugins.errors import BertfuseError
from pipeline.text import modules, squad, tasks, templates, token_ids
from pipeline.text.batches import Batches, Feeder, Run
from pipeline.text.examples import Example
from pipeline.text.runner import longest_sequence
from pipeline.text.tasks import Answer
from pipeline.text.tokenising import SharedTokenizer, Texts, require_whole_overflow, were_cut

if TYPE_CHECKING:
    from tokenizers import Encoding


@dataclass(frozen=True)
class Request:
    """What one call does with each of its texts."""

    route: Route
    prompt: str
    longest: int  # tokens
    prompt_length: int  # the tokens that pooling may leave out
    truncate_dim: int | None


@dataclass(slots=True)
class Prepared:
    request: Request
    texts: Texts
    windows: list[list["Encoding"]]  # each text's encodings, for a task that may need several
    batches: Batches
    cut: list[bool]
    tokens: list[int]  # of each text, in all its windows


def _route(record: Record, name: str | None) -> Route:
    known = [each for each in dict.fromkeys([QUERY, DOCUMENT, *record.prompts, *record.routes]) if each]
    if name is not None and name not in known:
        raise BertfuseError(f"the model has no prompt named {name!r}: choose from {', '.join(known)}")
    if (route := record.routes.get(name or DEFAULT, record.routes.get(DEFAULT))) is None:
        raise BertfuseError(
            f"the model has no default route: give one of {', '.join(record.routes)} as the prompt name"
        )
    return route


def longest_text(target: Artifact, prompt_name: str | None = None) -> int:
    """In tokens: the least of the engine's limit, the model's and its tokenizer's."""
    return longest_sequence(target, _route(target.record(), prompt_name).max_length)


class Processor:
    """It may be shared between threads."""

    def __init__(self, target: Artifact, record: Record | None = None) -> None:
        require_whole_overflow()
        self.record, self._signature = record or target.record(), target.signature
        tokenizer = target.tokenizer()
        self._tokenizer, self._feeder = SharedTokenizer(tokenizer), Feeder(self._signature)
        self._longest = {n: longest_sequence(target, n) for n in {r.max_length for r in self.record.routes.values()}}
        self.longest = max(self._longest.values())  # of any route
        self._pools_by_mask = any(each.name == POOLING_MASK for each in self._signature.inputs)
        is_single = self.record.task.texts_taken == 1
        self._types_are_zero = is_single and tokenizer and not any(tokenizer.encode("a").type_ids)
        self._named: dict[str | None, Request] = {}

    def request(self, prompt_name: str | None = None, prompt: str | None = None) -> Request:
        """The name chooses the route, and the prompt too unless one is given."""
        if not isinstance(prompt_name, str | None) or not isinstance(prompt, str | None):
            raise BertfuseError("prompt and prompt_name each take one string")
        if prompt is not None:
            return self._request(_route(self.record, prompt_name), Example("the prompt", (prompt,)).texts[0])
        if prompt_name not in self._named:
            route = _route(self.record, prompt_name)
            self._named[prompt_name] = self._request(route, self.record.prompts.get(prompt_name or "", route.prompt))
        return self._named[prompt_name]

    def _request(self, route: Route, prompt: str) -> Request:
        longest, prompt_length = self._longest[route.max_length], 0
        if prompt and self.record.task in (Task.ENTITIES, Task.SPAN):
            raise BertfuseError(f"a model for {self.record.task.value} takes no prompt")
        if route.expansion and longest < min(route.expansion.length, route.max_length or route.expansion.length):
            raise BertfuseError(
                f"the model fills queries up to {route.expansion.length} tokens, but this engine ends at {longest}: "
                "build it with a larger -s"
            )
        leaves_out_prompt = self._pools_by_mask or not all(module.include_prompt for module in route.modules)
        if prompt and leaves_out_prompt and not route.template:
            (alone,) = self._tokenizer.encode([(prompt,)], self.longest, route=route)
            prompt_length = len(alone) - sum(alone.special_tokens_mask[-1:])
        if self._types_are_zero:  # reading them would cost as much as reading the ids
            route = replace(route, token_types=False)
        return Request(route, prompt, longest, prompt_length, self.record.truncate_dim)

    def require_fit(self, example: Example, request: Request) -> None:
        """Of a pair, or a text that may be half of one."""
        if self.record.needs_pairs and len(example.texts) == 1:
            raise BertfuseError(
                f"{example.where} is a single text, but a reranker or other cross-encoder scores pairs: "
                "give each text with its query, by --query, by --pair-column or as (query, text)"
            )
        if self.record.task is Task.SPAN and len(example.texts) == 2:
            squad.require_short_question(self._tokenizer, example, request.longest, request.route)

    def _whole_ids(self, route: Route, text: str) -> list[int]:
        return self._tokenizer.encode([(text,)], sys.maxsize, offsets=False, route=route)[0].ids

    def encodings(self, texts: Texts, request: Request) -> tuple[list["Encoding"], list[bool]]:
        """One for each text, and whether that was cut."""
        route, offsets = request.route, self.record.task is Task.ENTITIES
        if self.record.drops_empty_pair and self.record.task.texts_taken is None:
            texts = [text if text[-1] else text[:1] for text in texts]
        if route.template:
            texts = [(templates.filled(route.template, request.prompt, text),) for text in texts]
        elif request.prompt:
            texts = [(request.prompt + text[0], *text[1:]) for text in texts]
        encodings = self._tokenizer.encode(texts, request.longest, offsets=offsets, route=route)
        cut = were_cut(encodings, request.longest)
        if route.template:
            ids_of = functools.partial(self._whole_ids, route)
            encodings = templates.with_end_restored(route.template, request.prompt, encodings, request.longest, ids_of)
        if route.expansion:
            for encoding in encodings:
                encoding.pad(route.expansion.length, pad_id=route.expansion.token_id)
        return encodings, cut

    def prepare(self, texts: Texts, request: Request, profiles: Sequence[Sequence[int]]) -> Prepared:
        route, task = request.route, self.record.task
        if task is Task.SPAN:
            windows = squad.windows_of(self._tokenizer, texts, request.longest, route)
            encodings, cut = [*itertools.chain(*windows)], [False] * len(texts)
            lengths = list(map(len, encodings))
            tokens = [sum(map(len, each)) for each in windows]
        else:
            encodings, cut = self.encodings(texts, request)
            windows = []
            tokens = lengths = list(map(len, encodings))
        groups = [] if route.token_weights else self._feeder.groups(profiles, lengths)
        batches = Batches(self._feeder, encodings, groups, route, request.prompt_length)
        return Prepared(request, texts, windows, batches, cut, tokens)

    def prepare_ids(self, rows: list[list[int]], request: Request, profiles: Sequence[Sequence[int]]) -> Prepared:
        """For an embedding model. The ids are whole: they get no prompt and no special tokens."""
        route = request.route
        (sample,) = self._tokenizer.encode([("a",)], request.longest, route=route)
        vocabulary = self._tokenizer.library.get_vocab_size()
        encodings: list[Any] = token_ids.checked(rows, sample, vocabulary, request.longest, route.truncation_side)
        tokens = list(map(len, encodings))
        groups = [] if route.token_weights else self._feeder.groups(profiles, tokens)
        batches, cut = Batches(self._feeder, encodings, groups, route), [len(ids) > request.longest for ids in rows]
        return Prepared(request, [("",)] * len(rows), [], batches, cut, tokens)

    def shortened(self, texts: Sequence[str], tokens: int) -> list[str]:
        """The start of each text, up to so many tokens."""
        bare = Route("", add_special_tokens=False)
        encodings = self._tokenizer.encode([(text,) for text in texts], self.longest, route=bare)
        ends = (each.offsets[tokens - 1][1] if len(each) > tokens else None for each in encodings)
        return [text[:end] for text, end in zip(texts, ends, strict=True)]

    def token_outputs(self, prepared: Prepared, run: Run, output: str) -> list[np.ndarray]:
        """Each text's part of an output that has a vector for each token."""
        rows = prepared.batches.rows(run, [output])
        return [vectors[:tokens] for (vectors,), tokens in zip(rows, prepared.tokens, strict=True)]

    def outputs(self, prepared: Prepared, run: Run) -> Iterator[tuple[list[int], np.ndarray]]:
        """For each batch, the indices of its texts and their rows of the route's output."""
        request, route = prepared.request, prepared.request.route
        width = request.truncate_dim if self.record.task is Task.EMBEDDING else None
        for indices, outputs in prepared.batches.outputs(run):
            rows = outputs[route.output][: len(indices)]
            if route.modules:
                lengths = np.array([prepared.tokens[index] for index in indices])
                rows = modules.apply(route.modules, rows, lengths, request.prompt_length)
            yield indices, rows[:, :width] if width else rows

    def table(self, prepared: Prepared, run: Run) -> np.ndarray:
        """An output that has one vector for each text, in their order."""
        table = np.empty((0, 0), np.float32)
        for indices, rows in self.outputs(prepared, run):
            if not len(table):  # exports need not declare the width
                table = np.empty((len(prepared.texts), rows.shape[1]), rows.dtype)
            table[indices] = rows
        return table

    def span_logits(self, prepared: Prepared, run: Run) -> Iterator[tuple[str, squad.Windows]]:
        """Each context with its windows and their logits."""
        rows = iter(prepared.batches.rows(run, self._signature.outputs))
        for (_, context), windows in zip(prepared.texts, prepared.windows, strict=True):
            yield context, [(window, next(rows)) for window in windows]

    def _batch_answers(self, prepared: Prepared, indices: list[int], rows: np.ndarray) -> list[Answer]:
        request = prepared.request
        if self.record.task is Task.SPARSE:
            return [tasks.sparse(row, request.route) for row in rows]
        encodings = [prepared.batches.encodings[index] for index in indices]
        if self.record.task is Task.ENTITIES:
            return tasks.entities(rows, self.record.labels, [prepared.texts[index][0] for index in indices], encodings)
        pairs = zip(rows, encodings, strict=True)
        return [tasks.token_vectors(row, encoding, request.route, request.truncate_dim) for row, encoding in pairs]

    def answers(self, prepared: Prepared, run: Run) -> list[Answer]:
        route = prepared.request.route
        if route.token_weights:
            weights = route.token_weights.values
            return [tasks.weighted_tokens(each.ids, weights, route) for each in prepared.batches.encodings]
        match self.record.task:
            case Task.EMBEDDING:
                return [{"embedding": vector} for vector in self.table(prepared, run)]
            case Task.SCORE:
                return tasks.scores(self.table(prepared, run), self.record)
            case Task.LABEL:
                return tasks.classes(self.table(prepared, run), self.record)
            case Task.SPAN:
                return [vars(span) for span in squad.best_spans(list(self.span_logits(prepared, run)))]
        answers = {  # batch by batch, since these outputs are far larger than their answers
            index: answer
            for indices, rows in self.outputs(prepared, run)
            for index, answer in zip(indices, self._batch_answers(prepared, indices, rows), strict=True)
        }
        return [answers[index] for index in range(len(answers))]
