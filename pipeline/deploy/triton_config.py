"""A model's config.pbtxt for Triton Inference Server."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_graphsurgeon as gs
from google.protobuf.text_encoding import CEscape

from pipeline.artifact.loading import Artifact
from pipeline.artifact.manifest import TENSORRT
from pipeline.artifact.signature import Signature
from pipeline.plugins.dtypes import dtype_of
from pipeline.plugins.errors import BertfuseError
from pipeline.settings import DEFAULT_BATCH

_QUEUE_MICROSECONDS = 100
_TYPES = {"bool": "BOOL", "float16": "FP16", "float32": "FP32", "float64": "FP64"}
_TYPES |= {f"{sign}int{bits}": f"{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


@dataclass(frozen=True)
class _Enum:
    name: str


def _lines(message: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    """Protobuf's text format. A list is a repeated field."""
    for key, values in message.items():
        if isinstance(values, list) and all(type(value) is int for value in values):
            yield f"{indent}{key}: {values}"
            continue
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, Mapping):
                yield from (f"{indent}{key} {{", *_lines(value, indent + "  "), f"{indent}}}")
            elif isinstance(value, str):
                yield f'{indent}{key}: "{CEscape(value.encode(), as_utf8=False)}"'
            else:
                yield f"{indent}{key}: {value.name if isinstance(value, _Enum) else str(value).lower()}"


def _tensor(name: str, dtype: str, shape: Sequence[Any] | None, batched: bool) -> dict[str, Any]:
    if dtype not in _TYPES or shape is None:
        raise BertfuseError(f"'{name}' needs a declared shape and one of the types {', '.join(_TYPES)} to be served")
    dims = [size if isinstance(size, int) and size > 0 else -1 for size in shape[batched:]]
    described = {"name": name, "data_type": _Enum(f"TYPE_{_TYPES[dtype]}"), "dims": dims or [1]}
    return described if dims else described | {"reshape": {"shape": []}}


def is_plan(target: Artifact) -> bool:
    return target.manifest is not None and target.manifest.backend == TENSORRT


def _has_batch_axis(signature: Signature, outputs: Sequence[gs.Tensor]) -> bool:
    shapes = [each.shape for each in (*signature.inputs, *outputs)]
    return all(shape and not (isinstance(shape[0], int) and shape[0] > 0) for shape in shapes)


def config_of(target: Artifact, by_token: Sequence[str] | None) -> str:
    """With `by_token`, the outputs to cut back, requests of different lengths are padded into one batch.

    It names no model, so that the folder can be renamed.
    """
    signature, outputs, manifest = target.signature, target.model.graph.outputs, target.manifest
    profiles = list(map(tuple, manifest.profiles)) if manifest else []
    usual = manifest.usual_profile if manifest else (DEFAULT_BATCH,)
    batched = _has_batch_axis(signature, outputs)
    ragged = {"allow_ragged_batch": True} if batched and by_token is not None else {}
    config: dict[str, Any] = {"platform": "tensorrt_plan"} if is_plan(target) else {"backend": "python"}
    config["max_batch_size"] = batched * (usual if is_plan(target) else max(profiles, default=usual))[0]
    config["input"] = [_tensor(each.name, each.type, each.shape, batched) | ragged for each in signature.inputs]
    config["output"] = [_tensor(each.name, dtype_of(each).name, each.shape, batched) for each in outputs]
    if batched:
        config["dynamic_batching"] = {"max_queue_delay_microseconds": _QUEUE_MICROSECONDS}
    # With no list of GPUs, the count is for each of them. KIND_AUTO is the CPU where there is none.
    config["instance_group"] = {"count": 1, "kind": _Enum("KIND_AUTO" if manifest else "KIND_CPU")}
    if is_plan(target):
        config["instance_group"] |= {"kind": _Enum("KIND_GPU"), "profile": str(profiles.index(usual))}
    elif ragged and by_token:
        cut_back = ",".join(str(signature.outputs.index(name)) for name in by_token)
        config["parameters"] = {"key": "outputs_by_token", "value": {"string_value": cut_back}}
    return "\n".join(_lines(config)) + "\n"
