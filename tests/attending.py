"""One attention with its projection, made of any parts, and NumPy's answer for some of its queries."""

from dataclasses import dataclass

import numpy as np

from pipeline.plugins import ops
from pipeline.plugins.ops.attention import Attention
from tests.graphs import Builder


@dataclass(frozen=True)
class Parts:
    heads: int
    head_size: int
    kv_heads: int = 0
    back: int = -1
    ahead: int = -1
    rotary: bool = False
    head_norm: bool = False
    terms: tuple[str, ...] = ()
    bias: bool = False


BOTH_TERMS = ("position_keys", "position_queries")


def attention_model(parts, longest, width=32, packed=True):
    """Its second output is token 0, which is a query even where it is padding. Unless `packed`, all padding is."""
    b, size = Builder(), parts.head_size
    more = {"num_kv_heads": parts.kv_heads, "reach_back": parts.back, "reach_ahead": parts.ahead}
    more |= {"rotary": b.rotary(size, longest)} if parts.rotary else {}
    more |= b.head_norm(size) if parts.head_norm else {}
    more |= {"relative_bias": b.weight(parts.heads, 2 * longest - 1, scale=2)} if parts.bias else {}
    if parts.terms:
        tables = b.position_terms(parts.heads, size, longest)
        more |= {role: tables[role] for role in ("distance_buckets", *parts.terms)}
    context = b.attention(b.embedding(width, longest), parts.heads, b.input("attention_mask"), size, **more)
    return b.model(context=context, pooled=b.pool(context, "first" if packed else "mean"))


def _values(node):
    return {role: getattr(tensor, "values", None) for role, tensor in ops.operands(node).items()}


def _prepared(heads, gamma, epsilon, rotary):
    if gamma is not None:
        heads = heads * gamma / np.sqrt(np.mean(heads**2, -1, keepdims=True) + epsilon)
    if rotary is None:
        return heads
    return (np.ascontiguousarray(heads).view(np.complex64) * rotary.view(np.complex64)[:, None]).view(np.float32)


def some_answers(model, ids, mask, queries):
    """For these positions of one sequence. Unlike the op's body, it needs memory only in proportion to the length."""
    embedding, fc, node = model.graph.nodes[:3]
    tables, linear, given, described = _values(embedding), _values(fc), _values(node), Attention.of(node)
    length, group, epsilon = len(ids), described.group, np.float32(node.attrs["head_epsilon"])
    x = tables["word_embeddings"][ids] + tables["position_embeddings"][:length]
    x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * tables["gamma"] + tables["beta"]
    qkv = (x @ linear["kernel"].T + linear["bias"]).reshape(length, described.kv_heads, group + 2, -1)
    rotary = given["rotary"][:length] if described.has_rotary else None
    q = qkv[queries, :, :group].reshape(len(queries), described.heads, -1)
    q = _prepared(q, given.get("query_gamma"), epsilon, None if rotary is None else rotary[queries])
    k = _prepared(qkv[:, :, group], given.get("key_gamma"), epsilon, rotary)

    distance = np.arange(length) - queries[:, None]
    seen = np.broadcast_to(mask != 0, distance.shape)
    seen = seen if described.reach_back is None else seen & (distance >= -described.reach_back)
    seen = seen if described.reach_ahead is None else seen & (distance <= described.reach_ahead)

    def by_distance(table):
        return table[distance + len(table) // 2]

    answers = []
    for head in range(described.heads):
        keys = k[:, head // group]
        scores = q[:, head] @ keys.T
        if "position_keys" in given:
            terms = q[:, head] @ given["position_keys"][head].T
            scores += np.take_along_axis(terms, by_distance(given["distance_buckets"]), 1)
        if "position_queries" in given:
            terms = given["position_queries"][head] @ keys.T
            scores += np.take_along_axis(terms, by_distance(given["distance_buckets"]), 0)
        scores = scores * described.scale + (
            by_distance(given["relative_bias"][head]) if "relative_bias" in given else 0
        )
        shares = np.exp(scores - scores.max(1, keepdims=True)) * seen
        answers.append(shares @ qkv[:, head // group, -1] / np.maximum(shares.sum(1, keepdims=True), 1e-30))
    return np.concatenate(answers, 1)


def paddings(length, seed=0):
    """None, on the right, on the left, scattered, and one long gap."""
    position, random = np.arange(length), np.random.default_rng(seed)
    scattered = (random.random(length) < 0.7) | (position == length // 2)
    gap = (position <= length // 8) | (position > length * 3 // 4)
    return np.stack([position >= 0, position <= length * 2 // 3, position >= length // 4, scattered, gap])
