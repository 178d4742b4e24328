"""Pieces of ONNX text that both bodies.py and attention_body.py use."""

from pipeline.plugins.ops.traits import Roles

LOWEST = -3.4028234663852886e38


def mask_of(has: Roles) -> str | None:
    return next((role for role in ("layout", "mask") if role in has), None)


def rms_gain(x: str, gain: str, epsilon: str = "epsilon") -> str:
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


def rms_norm(x: str, y: str, gamma: str, epsilon: str = "epsilon") -> str:
    """RMSNormalization itself needs opset 23."""
    return f"""{rms_gain(x, f"{y}_gain", epsilon)}
        {y}_unit = Mul({y}_gain_of, {y}_gain)
        {y}_gamma = Cast<to=1>({gamma})
        {y}_wide = Mul({y}_unit, {y}_gamma)
        {y} = CastLike({y}_wide, {x})
    """
