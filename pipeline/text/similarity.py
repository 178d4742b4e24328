"""sentence-transformers' similarity functions, on NumPy arrays and SciPy's sparse ones."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from pipeline.plugins.errors import BertfuseError
from pipeline.text.modules import normalized

_DISTANCES = {"euclidean": ("euclidean", 2), "manhattan": ("cityblock", 1)}  # SciPy's name, and the norm's order
_BY_TOKEN: dict[str, Callable[[np.ndarray], float]] = {"maxsim": np.sum, "meanmaxsim": np.mean}


def _array(values: Any) -> np.ndarray:
    if hasattr(values, "to_dense"):  # a PyTorch tensor
        values = values.detach().to_dense().float().cpu()
    return np.asarray(values, np.float32)


def _vectors(values: Any, name: str) -> Any:
    """[count, width], from that or from one vector."""
    if not sparse.issparse(values):
        rows = np.atleast_2d(_array(list(map(_array, values)) if isinstance(values, Sequence) else values))
        return normalized(rows) if name == "cosine" else rows
    rows = sparse.csr_array(values.reshape(-1, values.shape[-1]))
    if name == "cosine":
        return rows.multiply(1 / np.maximum(np.sqrt((rows * rows).sum(1)), 1e-12)[:, None]).tocsr()
    return rows.toarray() if name in _DISTANCES else rows


def _texts(values: Any) -> list[np.ndarray]:
    """Each text's [tokens, width], from several or from one."""
    return [_array(values)] if getattr(values, "ndim", 0) == 2 else list(map(_array, values))


def _late_interaction(name: str, query: np.ndarray, document: np.ndarray) -> float:
    return _BY_TOKEN[name]((query @ document.T).max(1, initial=-np.inf))


def _dense(values: Any) -> np.ndarray:
    return np.asarray(values.toarray() if sparse.issparse(values) else values, np.float32)


def _require_known(name: str) -> None:
    if name not in ("cosine", "dot", *_DISTANCES):
        raise BertfuseError(f"the model's similarity function '{name}' is not supported")


def all_pairs(name: str, first: Any, second: Any) -> np.ndarray:
    """[len(first), len(second)]. A distance is negated, so that more is always nearer."""
    if name in _BY_TOKEN:
        documents = _texts(second)
        return _dense([[_late_interaction(name, query, each) for each in documents] for query in _texts(first)])
    _require_known(name)
    a, b = _vectors(first, name), _vectors(second, name)
    return _dense(-cdist(a, b, _DISTANCES[name][0]) if name in _DISTANCES else a @ b.T)


def pairwise(name: str, first: Any, second: Any) -> np.ndarray:
    """Of each in `first` with the one at its place in `second`."""
    if name in _BY_TOKEN:
        pairs = zip(_texts(first), _texts(second), strict=True)
        return _dense([_late_interaction(name, *pair) for pair in pairs])
    _require_known(name)
    a, b = _vectors(first, name), _vectors(second, name)
    return _dense(-np.linalg.norm(a - b, _DISTANCES[name][1], 1) if name in _DISTANCES else (a * b).sum(1))
