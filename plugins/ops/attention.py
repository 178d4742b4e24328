"""Attention, described once for every op that `attends`, and for the passes and launches that handle them.

A token's projection is laid out [kv_heads, group + 2, head_size]: a group of query heads, then the key head and the
value head that they share. With as many of each, that is [heads, 3, head_size].

Positions count in the padded sequence, and a distance is the key's position minus the query's. In this order:

    query_gamma, key_gamma   [head_size]. An RMSNorm of each head of Q and of K, with `head_epsilon`.
    rotary                   [positions, head_size]. Channels 2i and 2i + 1 of Q and K are a pair (a, b), and columns 2i
                             and 2i + 1 its cosine and sine. The pair becomes (a cos - b sin, b cos + a sin).
    distance_buckets         int32 [distances], centred on a distance of 0: a row of each of the next two.
    position_keys            [heads, buckets, head_size]. The query's product with that row is added to Q K'.
    position_queries         [heads, buckets, head_size]. So is the key's.
    scale                    Multiplies all of that.
    score_cap                Unless 0, the score s becomes score_cap * tanh(s / score_cap).
    relative_bias            [heads, distances], centred on a distance of 0. It is added.
    reach_back, reach_ahead  A query sees the real keys at distances from -reach_back to reach_ahead. If there is a
                             limit and it sees none, which only padding can, its result is zero.
    padded_queries           "attend" as said. With "attend_or_mean", one that sees no key gets the mean of all values,
                             padding's too, as in exports that fill with the lowest float. With "mean", all of them do.
                             An engine has no values for padding, so `build` makes this "attend".
"""

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.plugins.ops.traits import Attribute, Attributes, Holds, Roles, holding, operands

MAX_HEAD_SIZE = 256
UNLIMITED = -1  # a reach

OPERANDS = [
    *holding(Holds.MASK, "mask?"),
    *holding(Holds.WEIGHTS, "relative_bias? query_gamma? key_gamma? rotary?"),
    *holding(Holds.WEIGHTS, "distance_buckets? position_keys? position_queries?"),
]
ATTRIBUTES = {
    "num_heads": Attribute(1),
    "scale": Attribute(1.0),
    "num_kv_heads": Attribute(0, added_later=True),  # 0 for as many as num_heads
    "reach_back": Attribute(UNLIMITED, added_later=True),
    "reach_ahead": Attribute(UNLIMITED, added_later=True),
    "head_epsilon": Attribute(0.0, added_later=True),
    "score_cap": Attribute(0.0, added_later=True),
    "padded_queries": Attribute("attend", ("attend", "attend_or_mean", "mean"), added_later=True),
}
SHARED_TABLES = ("rotary", "distance_buckets")  # a file holds equal ones once, however many layers read them


def _projection(node: gs.Node) -> tuple[int, int]:
    """The width of Q, K and V together, and their heads."""
    given, heads = operands(node), node.attrs["num_heads"]
    width = given["kernel"].shape[0] if "kernel" in given else given["qkv"].shape[-1]
    return width, heads + 2 * (node.attrs["num_kv_heads"] or heads)


@dataclass(frozen=True)
class Attention:
    """softmax(scale * Q K' + bias) V for each head."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    score_cap: float  # 0 for none
    reach_back: int | None  # None for no limit
    reach_ahead: int | None  # 0 is causal
    has_mask: bool  # packed tokens need none
    has_relative_bias: bool
    has_head_norm: bool
    has_rotary: bool
    has_position_terms: bool

    @staticmethod
    def described(roles: Roles, attributes: Attributes, width: int) -> "Attention":
        """`width` is the output's."""
        heads, back, ahead = attributes["num_heads"], attributes["reach_back"], attributes["reach_ahead"]
        return Attention(
            heads=heads,
            kv_heads=attributes["num_kv_heads"] or heads,
            head_size=width // heads,
            scale=attributes["scale"],
            score_cap=attributes["score_cap"],
            reach_back=None if back == UNLIMITED else back,
            reach_ahead=None if ahead == UNLIMITED else ahead,
            has_mask="mask" in roles,
            has_relative_bias="relative_bias" in roles,
            has_head_norm="query_gamma" in roles,
            has_rotary="rotary" in roles,
            has_position_terms="distance_buckets" in roles,
        )

    @staticmethod
    def of(node: gs.Node) -> "Attention":
        """Of a node at any stage. In an engine, one that writes 8 bits declares no shape for its output."""
        if (width := node.outputs[0].shape[-1]) is None:
            projected, heads = _projection(node)
            width = projected // heads * node.attrs["num_heads"]
        return Attention.described(operands(node), node.attrs, width)

    @property
    def width(self) -> int:
        """Of the output."""
        return self.heads * self.head_size

    @property
    def group(self) -> int:
        """The query heads that share a key head."""
        return self.heads // self.kv_heads

    @property
    def projected_heads(self) -> int:
        """Those of Q, K and V together."""
        return self.heads + 2 * self.kv_heads

    @property
    def has_reach(self) -> bool:
        return self.reach_back is not None or self.reach_ahead is not None


def projection_rows(query: np.ndarray, key: np.ndarray, value: np.ndarray, head_size: int) -> np.ndarray:
    """Three kernels [outputs, inputs], or three biases, as one."""
    kv_heads, rest = len(key) // head_size, query.shape[1:]
    return np.concatenate([part.reshape(kv_heads, -1, *rest) for part in (query, key, value)], 1).reshape(-1, *rest)


def halves_as_pairs(head_size: int) -> np.ndarray:
    """The order of a head's channels that makes neighbours of i and i + head_size / 2, which most models rotate.

    Scores stay the same if Q, K and their gammas all take it.
    """
    return np.arange(head_size).reshape(2, -1).T.ravel()


def rotary_table(cosines: np.ndarray, sines: np.ndarray) -> np.ndarray:
    """From [positions, head_size / 2] of each."""
    return np.stack([cosines, sines], -1).reshape(len(cosines), -1).astype(np.float32)


def longest(node: gs.Node) -> int | None:
    """The most tokens that its tables by position or distance cover."""
    tables = operands(node)
    lengths = [tables["rotary"].shape[0]] if "rotary" in tables else []
    lengths += [(tables["distance_buckets"].shape[0] + 1) // 2] if "distance_buckets" in tables else []
    return min(lengths, default=None)


def check(node: gs.Node) -> None:
    """Of a node from a file. Kernels take their sizes from the attributes, and read that much of each table."""
    if node.attrs["num_heads"] < 1:
        raise ValueError("it has no heads")
    if node.attrs["num_kv_heads"] < 0 or node.attrs["num_heads"] % max(node.attrs["num_kv_heads"], 1):
        raise ValueError("its query heads cannot share its key heads evenly")
    if min(node.attrs["reach_back"], node.attrs["reach_ahead"]) < UNLIMITED:
        raise ValueError("its reach is negative")
    tables = operands(node)
    terms = [tables[role] for role in ("position_keys", "position_queries") if role in tables]
    if not 0 <= node.attrs["score_cap"] < np.inf or (node.attrs["score_cap"] and terms):
        raise ValueError("its scores cannot have this cap")
    if ("query_gamma" in tables) != ("key_gamma" in tables) or ("distance_buckets" in tables) != bool(terms):
        raise ValueError("it lacks one of the operands that go together")
    by_channel = [*terms, *(tables[role] for role in ("query_gamma", "key_gamma", "rotary") if role in tables)]
    projected, heads = _projection(node)
    if any(table.shape[-1] * heads != projected for table in by_channel):
        raise ValueError("a table is not as wide as its heads")
    if terms:
        buckets = tables["distance_buckets"].values
        if buckets.min() < 0 or any(tuple(t.shape[:-1]) != (node.attrs["num_heads"], terms[0].shape[1]) for t in terms):
            raise ValueError("its position terms do not fit its heads")
        if buckets.max() >= terms[0].shape[1]:
            raise ValueError("a distance has a bucket that its position terms lack")


def limit(node: gs.Node) -> str | None:
    return f"its heads are wider than {MAX_HEAD_SIZE}" if Attention.of(node).head_size > MAX_HEAD_SIZE else None
