"""Activations, and the sentence-transformers modules that another exporter left out of its graph, in NumPy."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from pipeline.artifact.record import Module
from pipeline.plugins.errors import BertfuseError

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda x: x,
    "sigmoid": special.expit,
    "softmax": lambda x: special.softmax(x, axis=-1),
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "log1p_relu": lambda x: np.log1p(np.maximum(x, 0)),
    "gelu": lambda x: x * special.ndtr(x),
    "silu": lambda x: x * special.expit(x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "logsigmoid": special.log_expit,
}
_LAYER_NORM_EPSILON = 1e-5


def normalized(x: np.ndarray) -> np.ndarray:
    return x / np.maximum(np.sqrt(np.vecdot(x, x))[..., None], 1e-12)


def _pooled(mode: str, x: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """From [batch, sequence, width], padded on the right, to [batch, width]."""
    if mode in ("cls", "lasttoken"):
        return x[np.arange(len(x)), mask.argmax(1) if mode == "cls" else mask.cumsum(1).argmax(1)]
    if mode == "max":
        return x.max(1, where=mask[..., None], initial=-np.inf)
    weights = (mask * np.arange(1, mask.shape[1] + 1) if mode == "weightedmean" else mask).astype(x.dtype)
    total, count = (weights[:, None] @ x)[:, 0], np.maximum(weights.sum(1, keepdims=True), 1e-9)
    return total if mode == "sum" else total / (np.sqrt(count) if mode == "mean_sqrt_len_tokens" else count)


def _applied(module: Module, x: np.ndarray, real: np.ndarray, prompt_length: int) -> np.ndarray:
    weights, activation = {name: each.values for name, each in module.weights.items()}, ACTIVATIONS[module.activation]
    match module.kind:
        case "Pooling":
            mask = real if module.include_prompt else real & (np.arange(real.shape[1]) >= prompt_length)
            return np.concatenate([_pooled(mode, x, mask) for mode in module.modes], -1)
        case "SpladePooling":
            return _pooled(module.modes[0], np.log1p(activation(x)), real)
        case "Dense":
            y = activation(x @ weights["linear.weight"].T + weights.get("linear.bias", 0))
            residual = x @ weights["residual.weight"].T if "residual.weight" in weights else x
            return y + residual if module.use_residual else y
        case "LayerNorm":
            scaled = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + _LAYER_NORM_EPSILON)
            return scaled * weights["norm.weight"] + weights["norm.bias"]
        case "Normalize":
            return normalized(x)


def apply(modules: Sequence[Module], x: np.ndarray, lengths: np.ndarray, prompt_length: int) -> np.ndarray:
    """`x` has a vector for each token, and `lengths` counts each row's real tokens."""
    x, real = x.astype(np.float32, copy=False), np.arange(x.shape[1]) < lengths[:, None]
    for module in modules:
        try:
            x = _applied(module, x, real, prompt_length)
        except (ValueError, KeyError, IndexError) as error:
            raise BertfuseError(
                f"the model's {module.kind} module does not fit the graph's output ({error}): "
                "give the model's folder to `bertfuse export`"
            ) from error
    return x
