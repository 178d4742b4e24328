"""How Triton turns a kernel's run-time arguments into PTX parameters.

Plans fill the parameters by position, and inline PTX reads some by name. Triton promises neither, so each compiled
kernel is checked.
"""

import json
import re
from collections.abc import Mapping

from pipeline.plugins.errors import BertfuseError

_TENSOR_MAP_BITS = 128 * 8
_DECLARATION = re.compile(r"\s*\.param\b.*?\.[bsu](\d+)\b.*?(\w+)(?:\[(\d+)\])?\s*")

Signature = Mapping[str, str]  # the type of each run-time argument as Triton spells it, in order


def require_of_triton(holds: object, expected: str) -> None:
    if not holds:
        raise BertfuseError(f"this version of Triton does not {expected}: install one that bertfuse asks for")


def block_of(descriptor_type: str) -> list[int]:
    return json.loads(descriptor_type[descriptor_type.index("[") : -1])


def _bits(argument_type: str) -> list[int]:
    """Of the parameters that an argument becomes. A descriptor is followed by its sizes, and then its strides."""
    if argument_type.startswith("tensordesc"):
        rank = len(block_of(argument_type))
        return [_TENSOR_MAP_BITS, *[32] * rank, *[64] * rank]
    return [64 if argument_type.startswith("*") else 32]


def ptx_name(entry: str, signature: Signature, argument: str) -> str:
    before = list(signature.values())[: list(signature).index(argument)]
    return f"{entry}_param_{sum(len(_bits(each)) for each in before)}"


def checked_count(ptx: str, entry: str, signature: Signature) -> int:
    """The number of parameters. After the arguments' come some pointers to scratch memory, which stay null."""
    lists = re.findall(rf"\.entry\s+{entry}\s*\((.*?)\)", ptx, re.DOTALL)
    require_of_triton(len(lists) == 1, f"name the kernel {entry}")
    declarations = [_DECLARATION.fullmatch(text) for text in lists[0].split(",")]
    found = [each and (each[2], int(each[1]) * int(each[3] or 1)) for each in declarations]
    bits = [size for argument_type in signature.values() for size in _bits(argument_type)]
    bits += [64] * (len(found) - len(bits))
    expected = [(f"{entry}_param_{index}", size) for index, size in enumerate(bits)]
    require_of_triton(found == expected, f"give {entry} the expected parameters")
    return len(found)
