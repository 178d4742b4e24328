"""A gated FC: activation(x A' + a) * (x B' + b), from one kernel with twice as many rows as the output is wide.

The kernel takes BLOCK rows of A, then the same rows of B, and so on. Tensor cores give a thread the same two columns of
every eight, so a value meets its gate in one thread, and the result lies as a product of half the width would.
"""

import numpy as np

from pipeline.plugins.constants import GATE_BLOCK

BLOCK = GATE_BLOCK  # a gated output's width is a multiple of this


def gated_rows(activated: np.ndarray, linear: np.ndarray) -> np.ndarray:
    """Two kernels [outputs, inputs], or two biases, as one."""
    rest = activated.shape[1:]
    return np.stack([part.reshape(-1, BLOCK, *rest) for part in (activated, linear)], 1).reshape(-1, *rest)
