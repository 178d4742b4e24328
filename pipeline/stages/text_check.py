"""The export's last check: real texts get the same answers from it as from the model's own library.

So a saved setting that the text record lacks stops the export, where it would have changed answers.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline.artifact.loading import Artifact
from pipeline.artifact.record import DEFAULT, Record, Task
from pipeline.importers.loaded import Library, Text
from pipeline.plugins.dtypes import Arrays
from pipeline.plugins.errors import BertfuseError, first_line
from pipeline.text.processor import Processor, Request, Run
from pipeline.text.runner import on_cpu
from pipeline.text.squad import window_of
from pipeline.text.tasks import Answer

_TOLERANCE = 1e-3  # of a vector's length, or of 1 + a score's size
_LONGEST_RUN = 1024  # tokens: where the model takes more, a text that it must cut is only tokenised
_TEXTS = [
    "The ferry to Tromsø leaves at 7:45, unless the wind turns north.",
    "  NASA's café serves crêpes,\tand 拉面 too!\n",
    "Is [MASK] or <mask> a word, or is [SEP] or </s>?",
    "",
]
_OTHER_PROMPT = "Find the answer to this: "


def _long_text(tokens: int) -> str:
    """It has at least this many tokens, and no two parts of it are the same."""
    return " ".join(f"On day {day} the ferry left late." for day in range(tokens // 7 + 1))


def _texts(record: Record, longest: int) -> list[Text]:
    long = _long_text(longest)
    if record.task is Task.SPAN:
        return [("Why?", text) for text in (*_TEXTS[:3], long)]
    singles: list[Text] = [] if record.needs_pairs else [(text,) for text in (*_TEXTS, long)]
    pairs: list[Text] = [("When?", text) for text in (*_TEXTS, long)] if record.task.texts_taken is None else []
    return [*singles, *pairs, *([(long, _TEXTS[0])] if pairs else [])]


def _prompts(record: Record) -> Iterator[tuple[str | None, str | None]]:
    """Each name, and then a prompt that the model did not save."""
    yield from (
        (name or None, None) for name in dict.fromkeys([*record.routes, *record.prompts]) if _known(record, name)
    )
    if record.task not in (Task.ENTITIES, Task.SPAN):
        yield next(iter(record.routes)) or None, _OTHER_PROMPT


def _known(record: Record, name: str) -> bool:
    return name in record.routes or DEFAULT in record.routes


def _same(found: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        return all(key in found and _same(found[key], each) for key, each in wanted.items())
    if isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(_same, found, wanted))
    if isinstance(wanted, float | np.floating):
        return bool(np.isclose(found, wanted, _TOLERANCE, _TOLERANCE))
    if isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f" and found.shape == wanted.shape:
        return bool((np.linalg.norm(found - wanted, axis=-1) <= _TOLERANCE * np.linalg.norm(wanted, axis=-1)).all())
    return np.array_equal(found, wanted)


def _without_rounding(exported: Run, traced: Run) -> Run:
    """Between two labels, spans or sparse values that are almost equal, rounding alone can change the choice."""

    def run(feeds: Arrays) -> Arrays:
        found, wanted = exported(feeds), traced(feeds)
        close = {name: np.isclose(found[name], wanted[name], _TOLERANCE, _TOLERANCE / 10) for name in wanted}
        return {name: np.where(close[name], wanted[name], found[name]) for name in wanted}

    return run


class _Check:
    def __init__(self, target: Artifact, library: Library, traced: Run) -> None:
        self._processor, self._library = Processor(target), library
        self._runner = on_cpu("the export", target.model, self._processor.longest)
        self._steady = _without_rounding(self._runner.run, traced)

    def _ours(self, texts: list[Text], request: Request, run: Run) -> list[Answer]:
        return self._processor.answers(self._processor.prepare(texts, request, self._runner.profiles), run)

    def _differs(self, what: str, text: Text, name: str | None, prompt: str | None) -> BertfuseError:
        how = f" with the prompt name '{name}'" if name else f" with the prompt {prompt!r}" if prompt else ""
        shown = " and ".join(repr(each[:40] + "..." * (len(each) > 40)) for each in text)
        return BertfuseError(
            f"the export's {what} for {shown}{how} would differ from that of {self._library.name}, so the model has "
            "a setting that bertfuse does not carry: look for one in its tokenizer_config.json, "
            "sentence_bert_config.json and modules, and save the model without it"
        )

    def _answers(self, texts: list[Text], name: str | None, prompt: str | None) -> int:
        request, wanted, failure = self._processor.request(name, prompt), {}, None
        for text in texts:
            try:
                wanted[text] = self._library.answer(text, name, prompt)
            except Exception as error:  # such as for a long text where cutting is turned off
                failure = error
        if failure and not wanted:
            raise BertfuseError(f"{self._library.name} itself cannot run the model on text: {first_line(failure)}")
        for _, group in itertools.groupby(wanted, lambda text: sum(map(len, text)) > 2 * len(_TEXTS[0])):
            alike = list(group)  # short texts share a batch, so that padding is checked too
            for text, found in zip(alike, self._ours(alike, request, self._runner.run), strict=True):
                if not (
                    _same(found, wanted[text]) or _same(self._ours([text], request, self._steady)[0], wanted[text])
                ):
                    raise self._differs("answer", text, name, prompt)
        return len(wanted)

    def run(self, name: str | None, prompt: str | None, is_first: bool) -> int:
        record, request = self._processor.record, self._processor.request(name, prompt)
        longest = 2 * window_of(request.longest)[0] if record.task is Task.SPAN else request.longest
        if longest > _LONGEST_RUN and request.route.max_length:
            text = _texts(record, longest)[-1]
            (encoding,), _ = self._processor.encodings([text], request)
            if encoding.ids != self._library.token_ids(text, name, request.prompt):
                raise self._differs("list of tokens", text, name, prompt)
        # A long text that is not cut tests only the graph, so once is enough.
        texts = _texts(record, longest if longest <= _LONGEST_RUN else _LONGEST_RUN * is_first)
        return self._answers(texts if prompt is None else texts[:1], name, prompt)


def check_text(target: Artifact, library: Library, traced: Run) -> int:
    """`traced` runs the PyTorch module that was exported. Returns how many answers were compared."""
    check = _Check(target, library, traced)
    return sum(check.run(*how, is_first=not index) for index, how in enumerate(_prompts(target.record())))
