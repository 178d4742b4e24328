"""Threads share one tokenizer, whose settings are its state."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline import BertfuseError
from pipeline.artifact.record import Route
from pipeline.text import squad
from pipeline.text.examples import Example
from pipeline.text.tokenising import SharedTokenizer
from tests.servers import letter_tokenizer


def test_each_call_gets_its_own_settings():
    shared, texts = SharedTokenizer(letter_tokenizer()), ["a b c d e f g h i j k l"] * 50

    def agrees(turn):
        longest, side, library = 6 + turn // 3 % 2, ("left", "right")[turn // 5 % 2], letter_tokenizer()
        library.enable_truncation(longest, direction=side)
        found = shared.encode([(text,) for text in texts], longest, route=Route("", truncation_side=side))
        return [each.ids for each in found] == [library.encode(texts[0]).ids] * len(texts)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(100)))


def test_failed_call_holds_up_no_other():
    shared = SharedTokenizer(letter_tokenizer())
    with pytest.raises(BertfuseError, match="cannot be tokenised within 4 tokens"):
        shared.encode([("a b c d e",)], 4, stride=1)
    assert len(shared.encode([("a b c d e",)], 5)[0]) == 5


@pytest.mark.parametrize("words", [59, 94, 95, 500])
def test_question_must_leave_room_for_its_context(words):
    shared, route = SharedTokenizer(letter_tokenizer()), Route("")
    squad.require_short_question(shared, Example("row 1", ("a " * 58, "b")), 96, route)
    with pytest.raises(BertfuseError, match="row 2 has a question of more than 60 tokens"):
        squad.require_short_question(shared, Example("row 2", ("a " * words, "b")), 96, route)
