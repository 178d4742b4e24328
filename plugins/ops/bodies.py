"""What each op computes, in standard ONNX text (opset 18 and later).

A body gets the node's operand roles and attributes, and writes `y`. Numeric attributes are read with `@name`.
In a body, tokens never move: `layout`, the result of Pack, is simply the mask.
"""

from pipeline.plugins.ops import gates, norms
from pipeline.plugins.ops.traits import Attributes, Roles

LOWEST = -3.4028234663852886e38

# Each turns `linear` into `activated`.
ACTIVATIONS = {
    "none": "activated = Identity(linear)",
    "relu": "activated = Relu(linear)",
    "tanh": "activated = Tanh(linear)",
    "gelu": """
        wide = Cast<to=1>(linear)
        root_half = Constant<value_float=0.70710678>()
        inner = Mul(wide, root_half)
        curve = Erf(inner)
        {gate}""",
    "gelu_tanh": """
        wide = Cast<to=1>(linear)
        first_order = Constant<value_float=0.79788456>()
        third_order = Constant<value_float=0.035677408>()
        square = Mul(wide, wide)
        cubic = Mul(square, third_order)
        slope = Add(cubic, first_order)
        inner = Mul(wide, slope)
        curve = Tanh(inner)
        {gate}""",
    "silu": "sigmoid = Sigmoid(linear)\n activated = Mul(linear, sigmoid)",
    "log1p_relu": """
        wide = Cast<to=1>(linear)
        positive = Relu(wide)
        unit = Constant<value_float=1.0>()
        raised = Add(positive, unit)
        logarithm = Log(raised)
        activated = CastLike(logarithm, linear)""",
}
RISING_ACTIVATIONS = ("none", "relu", "tanh", "log1p_relu")  # they never fall
_GATE = """
    half = Constant<value_float=0.5>()
    halved = Mul(wide, half)
    unit = Constant<value_float=1.0>()
    gate = Add(curve, unit)
    wide_activated = Mul(halved, gate)
    activated = CastLike(wide_activated, linear)"""

# Each turns `real` [batch, sequence], of ones and zeros, into each token's `share` of the result.
_FIRST_REAL = "rank = CumSum(real, one)\n chosen = Equal(rank, unit)\n"
_SHARE_OF_CHOSEN = "chosen_share = Cast<to=1>(chosen)\n share = Mul(chosen_share, real)"
_TOTAL = "sum = ReduceSum({0}, axis_one)\n tiny = Constant<value_float=1e-9>()\n total = Max(sum, tiny)\n"
_SHARES = {
    "first_real": _FIRST_REAL + _SHARE_OF_CHOSEN,
    "last_real": _FIRST_REAL.replace("CumSum", "CumSum<reverse=1>") + _SHARE_OF_CHOSEN,
    "mean": _TOTAL.format("real") + "share = Div(real, total)",
    "mean_sqrt": _TOTAL.format("real") + "root = Sqrt(total)\n share = Div(real, root)",
    "weighted_mean": """
        rank = CumSum(real, one)
        begun = Min(rank, unit)
        distance = CumSum(begun, one)
        weight = Mul(distance, real)
        """
    + _TOTAL.format("weight")
    + "share = Div(weight, total)",
}
# Each picks one `chosen` position of each sequence, [batch, 1], whatever the mask says. The ids play a part only in
# "last_word": the last position whose id is not `padding_id`, or else the first.
CHOICES = {
    "last": """
        size = Shape<end=1>(x)
        length = Shape<start=1, end=2>(x)
        single = Constant<value_ints=[1]>()
        final = Sub(length, single)
        column = Concat<axis=0>(size, single)
        chosen = Expand(final, column)
    """,
    "last_word": """
        wide_ids = Cast<to=7>(input_ids)
        padding = Constant<value_int:int=@padding_id>()
        is_padding = Equal(wide_ids, padding)
        is_word = Not(is_padding)
        words = Cast<to=6>(is_word)
        one = Constant<value_int=1>()
        so_far = CumSum(words, one)
        chosen = ArgMax<axis=1>(so_far)
    """,
}
POOLINGS = ("first", "max", *_SHARES, *CHOICES)

# Each turns `input_ids` into each token's `counted` position, before the offset is added.
POSITIONS = {
    "sequence": """
        size = Shape(input_ids)
        length = Gather(size, one)
        counted = Range(zero, length, one)
    """,
    "ids": """
        wide_ids = Cast<to=7>(input_ids)
        is_padding = Equal(wide_ids, offset)
        is_word = Not(is_padding)
        steps = Cast<to=7>(is_word)
        running = CumSum(steps, one)
        counted = Mul(running, steps)
    """,
}

_ROUNDED_TO_INT8 = """
    scales, zero_points = Split<num_outputs=2>(x_scale_zero_point)
    stretched = Mul(x, scales)
    moved = Add(stretched, zero_points)
    least = Constant<value_float=-128.0>()
    most = Constant<value_float=127.0>()
    in_range = Clip(moved, least, most)
    rounded_x = Round(in_range)
"""


def _mask_of(has: Roles) -> str | None:
    return next((role for role in ("layout", "mask") if role in has), None)


def _rms_gain(x: str, gain: str, epsilon: str = "epsilon") -> str:
    """In FP32, with the last axis kept. `{gain}_of` is x in FP32."""
    return f"""
        {gain}_of = Cast<to=1>({x})
        {gain}_squares = Mul({gain}_of, {gain}_of)
        {gain}_axis = Constant<value_ints=[-1]>()
        {gain}_mean = ReduceMean({gain}_squares, {gain}_axis)
        {gain}_epsilon = Constant<value_float:float=@{epsilon}>()
        {gain}_floored = Add({gain}_mean, {gain}_epsilon)
        {gain}_root = Sqrt({gain}_floored)
        {gain} = Reciprocal({gain}_root)
    """


def _rms_norm(x: str, y: str, gamma: str, epsilon: str = "epsilon") -> str:
    """RMSNormalization itself needs opset 23."""
    return f"""{_rms_gain(x, f"{y}_gain", epsilon)}
        {y}_unit = Mul({y}_gain_of, {y}_gain)
        {y}_gamma = Cast<to=1>({gamma})
        {y}_wide = Mul({y}_unit, {y}_gamma)
        {y} = CastLike({y}_wide, {x})
    """


_LAYER_NORM = "LayerNormalization<axis=-1, epsilon:float=@epsilon>"


def _centres(attributes: Attributes) -> bool:
    return norms.KINDS[attributes["norm"]].centres


def _normalise(x: str, attributes: Attributes, y: str = "y") -> str:
    if _centres(attributes):
        return f"{y} = {_LAYER_NORM}({x}, gamma, beta)"
    return f"{_rms_norm(x, 'unshifted', 'gamma')} {y} = Add(unshifted, beta)"


def _linear(y: str, has: Roles, attributes: Attributes, normalizes: bool = False) -> str:
    text, x, product = "", "x", "product"
    if "x_scale" in has:  # the kernel's values are rounded to FP8 already. This needs opset 19.
        text, x, product = (
            "in_range = Mul(x, x_scale)\n fp8_x = Cast<to=17>(in_range)\n rounded_x = Cast<to=1>(fp8_x)",
            "rounded_x",
            "rescaled",
        )
    if "x_scale_zero_point" in has:
        text, x, product = _ROUNDED_TO_INT8, "rounded_x", "rescaled"
    if normalizes and not _centres(attributes):
        text, x = f"{text}{_rms_gain('x', 'x_gain')} scaled_x = Mul({x}, x_gain)", "scaled_x"
    elif normalizes:  # folding has centred the kernel's rows, so the mean of x need not be taken away
        text += f"""
            x_width = Shape<start=-1>(x)
            x_ones = ConstantOfShape<value=float[1] {{1}}>(x_width)
            x_normal, x_mean, x_gain = {_LAYER_NORM}(x, x_ones)
            scaled_x = Mul({x}, x_gain)
        """
        x = "scaled_x"
    return f"""{text}
        rows = Flatten<axis=-1>({x})
        row_products = Gemm<transB=1>(rows, kernel)
        leading = Shape<end=-1>({x})
        columns = Shape(bias)
        product_shape = Concat<axis=0>(leading, columns)
        product = Reshape(row_products, product_shape)
        {"rescaled = Mul(product, kernel_scale)" * ("kernel_scale" in has)}
        {y} = Add({product}, bias)
    """


def embedding(has: Roles, attributes: Attributes) -> str:
    text = """
        zero = Constant<value_int=0>()
        one = Constant<value_int=1>()
        words = Gather(word_embeddings, input_ids)
    """
    total = "words"
    if attributes["word_scale"] != 1:
        total = "scaled"
        text += """
            wide_scale = Constant<value_float:float=@word_scale>()
            factor = CastLike(wide_scale, words)
            scaled = Mul(words, factor)
        """
    if "position_embeddings" in has and "position_ids" not in has:
        text += "offset = Constant<value_int:int=@position_offset>()\n"
        text += POSITIONS[attributes["positions"]]
        text += "position_ids = Add(counted, offset)\n"
    if "token_type_embeddings" in has:
        text += f"""
            types = Gather(token_type_embeddings, {"token_type_ids" if "token_type_ids" in has else "zero"})
            typed = Add({total}, types)
        """
        total = "typed"
    if "position_embeddings" in has:
        text += f"""
        places = Gather(position_embeddings, position_ids)
        sum = Add({total}, places)
        """
        total = "sum"
    return text + (_normalise(total, attributes) if "gamma" in has else f"y = Identity({total})")


def fc(has: Roles, attributes: Attributes, normalizes: bool = False) -> str:
    activation = ACTIVATIONS[attributes["activation"]].format(gate=_GATE)
    if not attributes["gated"]:
        return f"{_linear('linear', has, attributes, normalizes)}{activation}\n y = Identity(activated)"
    return f"""{_linear("both", has, attributes, normalizes)}
        blocks_shape = Constant<value_ints=[-1, {2 * gates.BLOCK}]>()
        blocks = Reshape(both, blocks_shape)
        linear, multiplier = Split<axis=1, num_outputs=2>(blocks)
        {activation}
        gated_blocks = Mul(activated, multiplier)
        remainder = Constant<value_ints=[-1]>()
        gated_shape = Concat<axis=0>(leading, remainder)
        y = Reshape(gated_blocks, gated_shape)"""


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
        text += _rms_norm(q, "q_normal", "query_gamma", "head_epsilon")
        text += _rms_norm(k, "k_normal", "key_gamma", "head_epsilon")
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
        scores = Mul({products}, factor)
    """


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
    if mask := _mask_of(has):
        seen = "real_keys"
        text += f"""
            real = Cast<to=9>({mask})
            middle = Constant<value_ints=[1, 2]>()
            real_keys = Unsqueeze(real, middle)"""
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
    if mask and reaches:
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


def residual(has: Roles, attributes: Attributes) -> str:
    return "y = Add(x, skip)"


def skip_layer_norm(has: Roles, attributes: Attributes) -> str:
    return "sum = Add(x, skip)\n" + _normalise("sum", attributes)


def _real_tokens(has: Roles) -> str:
    if mask := _mask_of(has):
        return f"is_real = Cast<to=9>({mask})"
    return "size = Shape<end=2>(x)\n is_real = ConstantOfShape<value=bool[1] {1}>(size)"


def pool(has: Roles, attributes: Attributes) -> str:
    mode = attributes["mode"]
    if mode == "first":
        return "zero = Constant<value_int=0>()\n y = Gather<axis=1>(x, zero)"
    if mode in CHOICES:
        return CHOICES[mode] + "y = GatherND<batch_dims=1>(x, chosen)"
    text = _real_tokens(has)
    text += """
        real = Cast<to=1>(is_real)
        wide = Cast<to=1>(x)
        one = Constant<value_int=1>()
        unit = Constant<value_float=1.0>()
        axis_one = Constant<value_ints=[1]>()
        axis_two = Constant<value_ints=[2]>()
    """
    if mode == "max":
        text += f"""
            real_rows = Unsqueeze(is_real, axis_two)
            lowest = Constant<value_float={LOWEST}>()
            candidates = Where(real_rows, wide, lowest)
            largest = ReduceMax<keepdims=0>(candidates, axis_one)
            count = ReduceSum(real, axis_one)
            any_real = Min(count, unit)
            pooled = Mul(largest, any_real)
        """
    else:
        text += f"""{_SHARES[mode]}
            row_shares = Unsqueeze(share, axis_two)
            weighted = Mul(wide, row_shares)
            pooled = ReduceSum<keepdims=0>(weighted, axis_one)
        """
    return text + "y = CastLike(pooled, x)"


def normalize(has: Roles, attributes: Attributes) -> str:
    return """
        wide = Cast<to=1>(x)
        last = Constant<value_ints=[-1]>()
        length = ReduceL2(wide, last)
        floor = Constant<value_float:float=@epsilon>()
        divisor = Max(length, floor)
        unit = Div(wide, divisor)
        y = CastLike(unit, x)"""


def span_logits(has: Roles, attributes: Attributes) -> str:
    text = "index = Constant<value_int:int=@column>()\n logits = Gather<axis=2>(x, index)\n"
    if "layout" not in has:
        return text + "y = Identity(logits)"
    return f"""{text}
        real = Cast<to=9>(layout)
        lowest = Constant<value_float:float=@fill>()
        y = Where(real, logits, lowest)"""


def pack(has: Roles, attributes: Attributes) -> str:
    return "real = Cast<to=9>(mask)\n y = Cast<to=6>(real)"


def unpack(has: Roles, attributes: Attributes) -> str:
    if "layout" not in has:
        return "y = Identity(x)"
    return f"""{_normalise("x", attributes, "normal") if "gamma" in has else ""}
        real = CastLike(layout, x)
        last = Constant<value_ints=[2]>()
        real_rows = Unsqueeze(real, last)
        y = Mul({"normal" if "gamma" in has else "x"}, real_rows)"""


def norm_fc(has: Roles, attributes: Attributes) -> str:
    return fc(has, attributes, normalizes=True)


def fc_attention(has: Roles, attributes: Attributes) -> str:
    return _linear("qkv", has, attributes, attributes["normalizes"]) + attention(has, attributes)


def _held_sum(added: str, attributes: Attributes, y: str) -> str:
    if attributes["sum_scale"] == attributes["skip_scale"] == 1:
        return f"{y} = Add({added}, skip)"
    return f"""
        sum_factor = Constant<value_float:float=@sum_scale>()
        skip_factor = Constant<value_float:float=@skip_scale>()
        scaled_addend = Mul({added}, sum_factor)
        scaled_skip = Mul(skip, skip_factor)
        {y} = Add(scaled_addend, scaled_skip)"""


def norm_skip(has: Roles, attributes: Attributes) -> str:
    text = _normalise("x", attributes, "normal") if "gamma" in has else "normal = Identity(x)"
    if not norms.KINDS[attributes["sum_norm"]].centres:
        return f"{text}\n{_held_sum('normal', attributes, 'y')}"
    return f"""{text}
        {_held_sum("normal", attributes, "total")}
        last = Constant<value_ints=[-1]>()
        mean = ReduceMean(total, last)
        y = Sub(total, mean)"""


def fc_max_pool(has: Roles, attributes: Attributes) -> str:
    activation = ACTIVATIONS[attributes["activation"]]
    return f"""{_linear("products", has, attributes)}
        {_real_tokens(has)}
        real = Cast<to=1>(is_real)
        axis_one = Constant<value_ints=[1]>()
        axis_two = Constant<value_ints=[2]>()
        real_rows = Unsqueeze(is_real, axis_two)
        lowest = Constant<value_float={LOWEST}>()
        candidates = Where(real_rows, products, lowest)
        linear = ReduceMax<keepdims=0>(candidates, axis_one)
        {activation}
        any_real = ReduceMax(real, axis_one)
        y = Mul(activated, any_real)"""


def fc_skip(has: Roles, attributes: Attributes) -> str:
    if "skip_gamma" not in has:
        return _linear("linear", has, attributes) + _held_sum("linear", attributes, "y")
    layer_norm = f"normal = {_LAYER_NORM}(skip, skip_gamma)"
    return f"""{_linear("linear", has, attributes)}
        {layer_norm if _centres(attributes) else _rms_norm("skip", "normal", "skip_gamma")}
        y = Add(linear, normal)"""


def finish_norm(has: Roles, attributes: Attributes) -> str:
    return _normalise("x", attributes)
