"""A GEMM node's epilogue and its operands, for the portable kernel and those for sm_90 alike."""

from dataclasses import replace

from pipeline.plugins.kernels.configs import Epilogue
from pipeline.plugins.launches.call import Call
from pipeline.plugins.plan import Buffer


def epilogue_of(call: Call, slots: int, y: Buffer) -> Epilogue:
    """Of a kernel that stores to y. If that is not the call's own output, a second kernel adds the skip."""
    adds_skip = "skip" in call.inputs and y is call.y
    epilogue = Epilogue(
        y_type=y.dtype,
        copy_type=call.copy.dtype if call.copy and adds_skip else None,
        rescales="kernel_scale" in call.inputs,
        heads=call.heads,
        activation=call.attributes.get("activation", "none"),
        gated=bool(call.attributes.get("gated")),
        adds_skip=adds_skip,
        sum_scale=call.attributes.get("sum_scale", 1.0),
        skip_scale=call.attributes["skip_scale"] if adds_skip else 1.0,
        centres=call.centres_sum or not adds_skip,
    )
    # What a kernel does not use keeps its default, so that more nodes share one binary.
    if "x" in call.statistics:
        return replace(epilogue, normalizes="x", epsilon=call.attributes["epsilon"], slots=slots)
    if adds_skip and "skip_gamma" in call.inputs:
        return replace(epilogue, normalizes="skip", epsilon=call.attributes["epsilon"], slots=slots)
    return replace(epilogue, slots=slots) if adds_skip else epilogue


def linear_operands(call: Call, epilogue: Epilogue, y: Buffer) -> dict[str, Buffer | None]:
    """Those that every GEMM kernel takes, but for y itself."""
    return {
        **call.buffers("bias", "kernel_scale"),
        "statistics": call.statistics[epilogue.normalizes] if epilogue.normalizes else None,
        "y_scale": call.scale_for(call.copy if epilogue.copies else y),
    }


def head_operands(call: Call) -> dict[str, Buffer | None]:
    """Those of a kernel that can prepare the heads of Q and K."""
    operands = call.buffers("query_gamma", "key_gamma", "rotary", "positions")
    return operands if call.heads else dict.fromkeys(operands)


def residual_operands(call: Call, epilogue: Epilogue) -> dict[str, Buffer | None]:
    """Those of a kernel that can add the skip."""
    return {
        "skip": call.inputs["skip"] if epilogue.adds_skip else None,
        "skip_gamma": call.inputs["skip_gamma"] if epilogue.normalizes == "skip" else None,
        "y_statistics": call.statistics["y"] if epilogue.adds_skip else None,
        "copy": call.copy if epilogue.copies else None,
    }
