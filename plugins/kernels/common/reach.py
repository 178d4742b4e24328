"""Which keys a query sees under a window or a causal mask, as a range of slots in its sequence.

Reach counts in padded positions. Keys lie in the order of those, so the ones in reach are neighbours.
PARTS is a configs.AttentionParts. `place` is the layout, the sequence, its tokens, and the padded length.
"""

import triton
import triton.language as tl

from pipeline.plugins.kernels.common.packing import clamp, position_of


@triton.jit
def _keys_before(position: tl.tensor, place: tl.tuple, keys: tl.tensor) -> tl.tensor:
    layout, b, _, sequence = place
    first = position_of(layout, b, keys * 0, keys, sequence)
    count = clamp(position - first, keys)
    if layout is not None:
        if position_of(layout, b, tl.maximum(keys - 1, 0), keys, sequence) - first >= keys:
            count, step = count * 0, keys + 1  # there is padding between the keys: bisect
            while step > 1:
                step = (step + 1) // 2
                further = count + step
                is_before = (further <= keys) & (position_of(layout, b, further - 1, keys, sequence) < position)
                count = tl.where(is_before, further, count)
    return count


@triton.jit
def seen_by(slot: tl.tensor, place: tl.tuple, keys: tl.tensor, PARTS: tl.constexpr) -> tuple:
    """Each query's first key, and the end of its keys."""
    layout, b, length, sequence = place
    position = position_of(layout, b, clamp(slot, tl.maximum(length - 1, 0)), length, sequence)
    first, end = slot * 0, slot * 0 + keys
    if PARTS.reach_back is not None:
        first = _keys_before(position - PARTS.reach_back, place, keys)
    if PARTS.reach_ahead is not None:
        end = _keys_before(position + (PARTS.reach_ahead + 1), place, keys)
    return first, end


@triton.jit
def _is_in_order(end: tl.tensor, length: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Whether the queries before `end` are. One that is no key comes last, whatever its position."""
    return tl.minimum(end, length) <= keys


@triton.jit
def seen_by_any(
    first: tl.tensor, COUNT: tl.constexpr, length: tl.tensor, keys: tl.tensor, PARTS: tl.constexpr
) -> tuple:
    """A range with every key that COUNT queries see. It reads no positions: padding only moves keys out of reach."""
    in_order, start, end = _is_in_order(first + COUNT, length, keys), 0, keys
    if PARTS.reach_back is not None:
        start = tl.where(in_order, clamp(first - PARTS.reach_back, keys), 0)
    if PARTS.reach_ahead is not None:
        end = tl.where(in_order, tl.minimum(first + (COUNT + PARTS.reach_ahead), keys), keys)
    return start, end


@triton.jit
def seen_by_all(first: tl.tensor, COUNT: tl.constexpr, place: tl.tuple, keys: tl.tensor, PARTS: tl.constexpr) -> tuple:
    """A range of keys, perhaps empty, that each of COUNT queries sees. Their scores need no mask."""
    start, end = seen_by(first + (COUNT - 1), place, keys, PARTS)[0], seen_by(first, place, keys, PARTS)[1]
    return start, tl.where(_is_in_order(first + COUNT, place[2], keys), end, 0)
