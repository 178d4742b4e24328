"""What attention computes, as a body: see bodies.py."""

from pipeline.plugins.ops.body_parts import LOWEST, mask_of, rms_norm
from pipeline.plugins.ops.traits import Attributes, Roles


def _heads(attributes: Attributes) -> str:
    """Turns `qkv` into `q`, `k` and `v`, each FP32 [batch, heads, sequence, head_size]."""
    heads, kv_heads = attributes["num_heads"], attributes["num_kv_heads"]
    if kv_heads in (0, heads):
        return """
        heads = Constant<value_int:int=@num_heads>()
        head_axis = Unsqueeze(heads, front)
        parts = Constant<value_ints=[3, -1]>()
        split_shape = Concat<axis=0>(kept, head_axis, parts)
        split = Reshape(qkv, split_shape)
        wide = Cast<to=1>(split)
        stacked = Transpose<perm=[3, 0, 2, 1, 4]>(wide)
        q = Gather(stacked, zero)
        k = Gather(stacked, one)
        v = Gather(stacked, two)"""
    group = heads // kv_heads
    return f"""
        split_shape = Constant<value_ints=[0, 0, {heads + 2 * kv_heads}, -1]>()
        split = Reshape(qkv, split_shape)
        wide = Cast<to=1>(split)
        stacked = Transpose<perm=[0, 2, 1, 3]>(wide)
        head_count = Constant<value_int={heads}>()
        group = Constant<value_int={group}>()
        head = Range(zero, head_count, one)
        kv_head = Div(head, group)
        passed = Mul(kv_head, two)
        q_heads = Add(head, passed)
        stride = Add(group, two)
        group_start = Mul(kv_head, stride)
        k_heads = Add(group_start, group)
        v_heads = Add(k_heads, one)
        q = Gather<axis=1>(stacked, q_heads)
        k = Gather<axis=1>(stacked, k_heads)
        v = Gather<axis=1>(stacked, v_heads)"""


_POSITIONS_OF_KEYS = """
    size = Shape(qkv)
    length = Gather(size, one)
    keys = Range(zero, length, one)
"""
_DISTANCES = """
    back = Constant<value_ints=[1]>()
    queries = Unsqueeze(keys, back)
    distance = Sub(keys, queries)
"""
_ANGLES = """
    table_rows = Gather(rotary, keys)
    wide_rows = Cast<to=1>(table_rows)
    table_pairs = Constant<value_ints=[0, -1, 2]>()
    angles = Reshape(wide_rows, table_pairs)
    cosines, sines = Split<axis=-1, num_outputs=2>(angles)
    as_pairs = Constant<value_ints=[0, 0, 0, -1, 2]>()
    as_heads = Constant<value_ints=[0, 0, 0, -1]>()
"""
_ROTATED = """
    {x}_pairs = Reshape({x}, as_pairs)
    {x}_a, {x}_b = Split<axis=-1, num_outputs=2>({x}_pairs)
    {x}_a_cos = Mul({x}_a, cosines)
    {x}_a_sin = Mul({x}_a, sines)
    {x}_b_cos = Mul({x}_b, cosines)
    {x}_b_sin = Mul({x}_b, sines)
    {x}_first = Sub({x}_a_cos, {x}_b_sin)
    {x}_second = Add({x}_b_cos, {x}_a_sin)
    {x}_turned = Concat<axis=-1>({x}_first, {x}_second)
    {x}_rotated = Reshape({x}_turned, as_heads)
"""
_BUCKETS = """
    bucket_count = Size(distance_buckets)
    bucket_centre = Div(bucket_count, two)
    bucket_entry = Add(distance, bucket_centre)
    bucket = Gather(distance_buckets, bucket_entry)
    scores_shape = Shape(products)
    buckets = Expand(bucket, scores_shape)
"""
# Each adds a term to the products.
_POSITION_TERMS = {
    "position_keys": """
        wide_position_keys = Cast<to=1>(position_keys)
        position_keys_across = Transpose<perm=[0, 2, 1]>(wide_position_keys)
        query_by_bucket = MatMul({q}, position_keys_across)
        query_term = GatherElements<axis=3>(query_by_bucket, buckets)
        with_position_keys = Add({products}, query_term)
    """,
    "position_queries": """
        wide_position_queries = Cast<to=1>(position_queries)
        bucket_by_key = MatMul(wide_position_queries, k_across)
        key_term = GatherElements<axis=2>(bucket_by_key, buckets)
        with_position_queries = Add({products}, key_term)
    """,
}
_CAPPED = """
    cap = Constant<value_float:float=@score_cap>()
    share_of_cap = Div(uncapped, cap)
    bent = Tanh(share_of_cap)
    scores = Mul(bent, cap)
"""
_RELATIVE_BIAS = """
    table_size = Shape(relative_bias)
    span = Gather(table_size, one)
    centre = Div(span, two)
    entry = Add(distance, centre)
    wide_table = Cast<to=1>(relative_bias)
    by_distance = Gather<axis=1>(wide_table, entry)
    biased = Add(scores, by_distance)
"""
# Each narrows which keys are seen.
_REACHES = {
    "reach_back": """
        most_back = Constant<value_int:int=@reach_back>()
        earliest = Neg(most_back)
        within_reach_back = GreaterOrEqual(distance, earliest)
    """,
    "reach_ahead": """
        latest = Constant<value_int:int=@reach_ahead>()
        within_reach_ahead = LessOrEqual(distance, latest)
    """,
}


def _scores(has: Roles, attributes: Attributes) -> str:
    """Turns `q` and `k` into `scores`."""
    text, q, k = "", "q", "k"
    if "query_gamma" in has:
        text += rms_norm(q, "q_normal", "query_gamma", "head_epsilon")
        text += rms_norm(k, "k_normal", "key_gamma", "head_epsilon")
        q, k = "q_normal", "k_normal"
    if "rotary" in has:
        text += _ANGLES + _ROTATED.format(x=q) + _ROTATED.format(x=k)
        q, k = f"{q}_rotated", f"{k}_rotated"
    text += f"""
        k_across = Transpose<perm=[0, 1, 3, 2]>({k})
        products = MatMul({q}, k_across){_BUCKETS * ("distance_buckets" in has)}"""
    products = "products"
    for role in (role for role in _POSITION_TERMS if role in has):
        text, products = text + _POSITION_TERMS[role].format(q=q, products=products), f"with_{role}"
    return f"""{text}
        factor = Constant<value_float:float=@scale>()
        {"uncapped" if attributes["score_cap"] else "scores"} = Mul({products}, factor)
    {_CAPPED * bool(attributes["score_cap"])}"""


def attention(has: Roles, attributes: Attributes) -> str:
    """ops/attention.py describes the operands."""
    reaches = [name for name in _REACHES if attributes[name] >= 0]
    has_distances = bool(reaches) or "relative_bias" in has or "distance_buckets" in has
    text = """
        zero = Constant<value_int=0>()
        one = Constant<value_int=1>()
        two = Constant<value_int=2>()
        front = Constant<value_ints=[0]>()
        kept = Constant<value_ints=[0, 0]>()"""
    text += _POSITIONS_OF_KEYS * (has_distances or "rotary" in has) + _DISTANCES * has_distances
    text += _heads(attributes) + _scores(has, attributes) + _RELATIVE_BIAS * ("relative_bias" in has)
    scores, mixed, seen = "biased" if "relative_bias" in has else "scores", "mixed", None
    if mask := mask_of(has):
        seen = "real_keys"
        text += f"""
            real = Cast<to=9>({mask})
            middle = Constant<value_ints=[1, 2]>()
            real_keys = Unsqueeze(real, middle)"""
        if attributes["padded_queries"] == "mean":
            seen = "real_pairs"
            text += """
            around_queries = Constant<value_ints=[1, 3]>()
            real_queries = Unsqueeze(real, around_queries)
            real_pairs = And(real_keys, real_queries)"""
    for name in reaches:
        text += _REACHES[name] + (f"seen_{name} = And({seen}, within_{name})" if seen else "")
        seen = f"seen_{name}" if seen else f"within_{name}"
    if seen:
        text += f"""
            lowest = Constant<value_float={LOWEST}>()
            masked = Where({seen}, {scores}, lowest)
        """
        scores = "masked"
    text += f"""
        shares = Softmax<axis=-1>({scores})
        mixed = MatMul(shares, v)"""
    if mask and reaches and attributes["padded_queries"] == "attend":
        mixed = "mixed_or_zero"
        text += f"""
            seen_count = Cast<to=1>({seen})
            key_axis = Constant<value_ints=[-1]>()
            sees_any = ReduceMax(seen_count, key_axis)
            mixed_or_zero = Mul(mixed, sees_any)"""
    return f"""{text}
        by_token = Transpose<perm=[0, 2, 1, 3]>({mixed})
        merged_shape = Constant<value_ints=[0, 0, -1]>()
        merged = Reshape(by_token, merged_shape)
        y = CastLike(merged, qkv)"""
