"""What each op computes, in standard ONNX text (opset 18 and later).

A body gets the node's operand roles and attributes, and writes `y`. Numeric attributes are read with `@name`.
In a body, tokens never move: `layout`, the result of Pack, is simply the mask.
"""

from pipeline.plugins.ops import gates, norms
from pipeline.plugins.ops.attention_body import attention
from pipeline.plugins.ops.body_parts import LOWEST, mask_of, rms_gain, rms_norm
from pipeline.plugins.ops.traits import Attributes, Roles

_LOG1P_RELU = """
        wide = Cast<to=1>(linear)
        positive = Relu(wide)
        unit = Constant<value_float=1.0>()
        raised = Add(positive, unit)
        logarithm = Log(raised)"""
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
    "log1p_relu": f"""{_LOG1P_RELU}
        activated = CastLike(logarithm, linear)""",
    "log1p_log1p_relu": f"""{_LOG1P_RELU}
        raised_again = Add(logarithm, unit)
        second_logarithm = Log(raised_again)
        activated = CastLike(second_logarithm, linear)""",
}
RISING_ACTIVATIONS = ("none", "relu", "tanh", "log1p_relu", "log1p_log1p_relu")  # they never fall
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


_LAYER_NORM = "LayerNormalization<axis=-1, epsilon:float=@epsilon>"


def _centres(attributes: Attributes) -> bool:
    return norms.KINDS[attributes["norm"]].centres


def _normalise(x: str, attributes: Attributes, y: str = "y") -> str:
    if _centres(attributes):
        return f"{y} = {_LAYER_NORM}({x}, gamma, beta)"
    return f"{rms_norm(x, 'unshifted', 'gamma')} {y} = Add(unshifted, beta)"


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
        text, x = f"{text}{rms_gain('x', 'x_gain')} scaled_x = Mul({x}, x_gain)", "scaled_x"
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
    if "mask" in has:
        return f"""{text}{_normalise(total, attributes, "normal")}
        real = CastLike(mask, normal)
        last = Constant<value_ints=[2]>()
        real_rows = Unsqueeze(real, last)
        y = Mul(normal, real_rows)"""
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


def residual(has: Roles, attributes: Attributes) -> str:
    return "y = Add(x, skip)"


def skip_layer_norm(has: Roles, attributes: Attributes) -> str:
    return "sum = Add(x, skip)\n" + _normalise("sum", attributes)


def _real_tokens(has: Roles) -> str:
    if mask := mask_of(has):
        return f"is_real = Cast<to=9>({mask})"
    return "size = Shape<end=2>(x)\n is_real = ConstantOfShape<value=bool[1] {1}>(size)"


def neighbours(has: Roles, attributes: Attributes) -> str:
    reach = attributes["reach"]
    text = f"""{_real_tokens(has)}
        token_axis = Constant<value_ints=[1]>()
        last = Constant<value_ints=[2]>()
        real_rows = Unsqueeze(is_real, last)
        wide_zero = Constant<value_float=0.0>()
        zero = CastLike(wide_zero, x)
        zeroed = Where(real_rows, x, zero)
        margins = Constant<value_ints=[0, {reach}, 0, 0, {reach}, 0]>()
        padded = Pad(zeroed, margins)
        length = Shape<start=1, end=2>(x)"""
    for index in range(2 * reach + 1):
        text += f"""
        start_{index} = Constant<value_ints=[{index}]>()
        end_{index} = Add(start_{index}, length)
        shifted_{index} = Slice(padded, start_{index}, end_{index}, token_axis)"""
    return f"{text}\n y = Concat<axis=2>({', '.join(f'shifted_{index}' for index in range(2 * reach + 1))})"


# Turns `picked`, the token at the position `chosen`, into `y`.
_NAN_OUT_OF_REACH = """
    is_real = Cast<to=9>({mask})
    real = Cast<to=6>(is_real)
    token_axis = Constant<value_int=1>()
    token_axes = Constant<value_ints=[1]>()
    tokens = Shape(is_real)
    steps = ConstantOfShape<value=int64[1] {{1}}>(tokens)
    position = CumSum<exclusive=1>(steps, token_axis)
    most_back = Constant<value_int:int=@reach_back>()
    most_ahead = Constant<value_int:int=@reach_ahead>()
    earliest = Sub(chosen, most_back)
    latest = Add(chosen, most_ahead)
    is_late_enough = GreaterOrEqual(position, earliest)
    is_early_enough = LessOrEqual(position, latest)
    is_in_reach = And(is_late_enough, is_early_enough)
    in_reach = Cast<to=6>(is_in_reach)
    seen = Mul(in_reach, real)
    any_seen = ReduceMax(seen, token_axes)
    any_real = ReduceMax(real, token_axes)
    is_blind = Less(any_seen, any_real)
    nothing = Sub(picked, picked)
    not_a_number = Div(nothing, nothing)
    y = Where(is_blind, not_a_number, picked)"""


def _picked_token(has: Roles, attributes: Attributes) -> str:
    mode, is_checked = attributes["mode"], attributes.get("reach_back") is not None
    y = "picked" if is_checked else "y"
    if mode == "first":
        text = f"zero = Constant<value_int=0>()\n {y} = Gather<axis=1>(x, zero)"
        text += "\n chosen = Identity(zero)" * is_checked
    else:
        text = f"{CHOICES[mode]}{y} = GatherND<batch_dims=1>(x, chosen)"
    return text + _NAN_OUT_OF_REACH.format(mask=mask_of(has)) * is_checked


def pool(has: Roles, attributes: Attributes) -> str:
    mode = attributes["mode"]
    if mode == "first" or mode in CHOICES:
        return _picked_token(has, attributes)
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
        {layer_norm if _centres(attributes) else rms_norm("skip", "normal", "skip_gamma")}
        y = Add(linear, normal)"""


def finish_norm(has: Roles, attributes: Attributes) -> str:
    return _normalise("x", attributes)
