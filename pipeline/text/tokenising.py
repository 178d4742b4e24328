"""The library's tokenizer, shared between threads."""

import functools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pipeline.artifact.record import Route
from pipeline.plugins.errors import BertfuseError

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

Texts = Sequence[tuple[str, ...]]  # each is one text, or a pair
# Whether special tokens in a text are split, then the length, stride, strategy and side of the cut, if there is one.
_Settings = tuple[bool, tuple[int, int, str, str] | None]
_PLAIN = Route("")


@functools.cache
def require_whole_overflow() -> None:
    """tokenizers 0.23.1 and 0.23.2 drop a long context's later windows, and any sign that a text was cut."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(4)
    if len(tokenizer.encode("a " * 40).overflowing) != 9:
        raise BertfuseError(
            f"tokenizers {tokenizers.__version__} loses the later parts of long texts: "
            "`pip install 'tokenizers>=0.23.3,<1'`"
        )


class SharedTokenizer:
    """Calls with the same settings run at once, so that the library's threads need not rest between two of them.

    The settings are the tokenizer's state. A call with other ones waits until it is alone, and later calls wait for it.
    """

    def __init__(self, tokenizer: "Tokenizer | None") -> None:
        self._tokenizer = tokenizer
        self._settings: _Settings | None = None
        self._entrance = threading.Lock()
        self._calls: set[threading.Lock] = set()  # each is held until its call ends

    @property
    def library(self) -> "Tokenizer":
        if self._tokenizer is None:
            raise BertfuseError(
                "the model has no tokenizer to read text with: put its tokenizer.json beside the export"
            )
        return self._tokenizer

    def _change_to(self, settings: _Settings) -> None:
        for call in self._calls.copy():
            with call:
                pass
        self._settings = None
        self.library.encode_special_tokens, cut = settings
        if cut:
            self.library.enable_truncation(cut[0], stride=cut[1], strategy=cut[2], direction=cut[3])
        else:
            self.library.no_truncation()
        self._settings = settings

    def _call(self, settings: _Settings, method: Any, *arguments: Any, **options: Any) -> Any:
        with (call := threading.Lock()):
            try:
                with self._entrance:
                    if settings != self._settings:
                        self._change_to(settings)
                    self._calls.add(call)
                return method(*arguments, **options)
            finally:
                self._calls.discard(call)

    def encode(
        self, texts: Texts, longest: int, stride: int = 0, offsets: bool = True, route: Route = _PLAIN
    ) -> list["Encoding"]:
        """Texts are cut at `longest`. With a stride, only the second is, and its other windows are in `overflowing`."""
        encode_batch = self.library.encode_batch if offsets else self.library.encode_batch_fast
        strategy = "only_second" if stride else route.truncation
        settings = route.split_special_tokens, (longest, stride, strategy, route.truncation_side)
        inputs = [text if len(text) > 1 else text[0] for text in texts]
        try:
            if strategy == "longest_first" and [1 for text in texts if text[1:] and min(map(len, text)) > longest]:
                return self._encode_long_pairs(texts, longest, settings, route)
            return self._call(settings, encode_batch, inputs, add_special_tokens=route.add_special_tokens)
        except Exception as error:  # the library raises nothing narrower
            raise BertfuseError(f"the texts cannot be tokenised within {longest} tokens: {error}") from error

    def _encode_long_pairs(self, texts: Texts, longest: int, settings: _Settings, route: Route) -> list["Encoding"]:
        """The library pairs every cut-off piece of one text with every piece of the other: 1 GB for two of 20 kB.

        So each text is first cut to just over the limit. The longer stays longer, since an odd token goes to it.
        """
        uncut, apart = (route.split_special_tokens, None), [part for text in texts for part in text]
        parts = iter(self._call(uncut, self.library.encode_batch, apart, add_special_tokens=False))

        def joined(text: tuple[str, ...]) -> "Encoding":
            pair = [next(parts) for _ in text]
            least = min(map(len, pair))
            for part, size in [(part, longest + 1 + (len(part) > least)) for part in pair]:
                part.truncate(size + 1, direction=route.truncation_side)
                part.truncate(size, direction=route.truncation_side)  # which drops the first cut's pieces
            return self.library.post_process(pair[0], pair[1] if pair[1:] else None, route.add_special_tokens)

        return self._call(settings, list, map(joined, texts))


def were_cut(encodings: Sequence["Encoding"], longest: int) -> list[bool]:
    return [len(encoding) == longest and bool(encoding.overflowing) for encoding in encodings]
