"""Launches of attention, alone or after its QKV projection."""

from pipeline.plugins.launches import gemm
from pipeline.plugins.launches.call import Call
from pipeline.plugins.plan import Expr, Launch, next_power_of_two, scratch


def attention(call: Call) -> list[Launch]:
    qkv, heads = call.inputs["qkv"], call.attributes["num_heads"]
    batch, sequence = map(Expr.of, qkv.shape[:2])
    size = call.y.width // heads
    block = max(next_power_of_two(size), 16)
    keys = 64 if qkv.dtype.itemsize == 2 else 32
    arguments = {
        **call.buffers("qkv", "mask", "relative_bias", "layout"),
        "y": call.y,
        "sequence": sequence,
        "HEADS": heads,
        "SIZE": size,
        "SCALE": call.attributes["scale"],
        "DISTANCES": call.inputs["relative_bias"].width if "relative_bias" in call.inputs else 0,
        "QUERIES": keys,
        "KEYS": keys,
        "BLOCK": block,
    }
    return [Launch("attention.attend", batch * sequence.ceil_div(keys) * heads, arguments, 4, 2)]


def fc_attention(call: Call) -> list[Launch]:
    x = call.inputs["x"]
    qkv = scratch(x.dtype, *x.shape[:2], 3 * call.y.width)
    return [*gemm.fc(call.changed(y=qkv)), *attention(call.changed(qkv=qkv))]
