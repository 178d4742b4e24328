"""Quantisation-aware ONNX files, written by onnxruntime's quantiser and by PyTorch's fake quantisation."""

import numpy as np
import torch
from onnxruntime import quantization
from torch import nn

from tests import models, spellings


class _Examples(quantization.CalibrationDataReader):
    def __init__(self, names):
        generator = np.random.default_rng(0)
        feeds = {
            "input_ids": generator.integers(0, min(spellings.WORDS, models.SIZES["vocab_size"]), (32, 40)),
            "attention_mask": (np.arange(40) < generator.integers(1, 41, (32, 1))).astype(np.int64),
            "token_type_ids": generator.integers(0, 2, (32, 40)),
        }
        self._feeds = iter([{name: feeds[name] for name in names}])

    def get_next(self):
        return next(self._feeds, None)


def by_onnxruntime(source, path, inputs=("input_ids", "attention_mask", "token_type_ids"), **options):
    """A Q/DQ form of a tiny export, such as the `bert_onnx` fixture. By default: symmetric INT8 around each product."""
    symmetric = {"ActivationSymmetric": True, "OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]}
    defaults = {"op_types_to_quantize": ["MatMul", "Gemm"], "per_channel": True, "extra_options": symmetric}
    quantization.quantize_static(source, path, _Examples(inputs), **(options or defaults))
    return path


def rounded(x, peak):
    """As pytorch-quantization does it for export."""
    return torch.fake_quantize_per_tensor_affine(x, peak / 127, 0, -128, 127)


class QuantLinear(nn.Module):
    def __init__(self, linear, peak, gains=None):
        super().__init__()
        self.linear, self.peak, self.gains = linear, peak, gains
        self.steps = linear.weight.detach().abs().amax(1) / 127
        self.zeros = torch.zeros(len(self.steps), dtype=torch.int32)

    def weight(self):
        return torch.fake_quantize_per_channel_affine(self.linear.weight, self.steps, self.zeros, 0, -128, 127)

    def forward(self, x):
        x = rounded(x if self.gains is None else x * self.gains, self.peak)
        return nn.functional.linear(x, self.weight(), self.linear.bias)


PEAKS = {"q": 4.0, "k": 5.0, "v": 4.5, "out": 3.0, "up": 6.0, "down": 3.5}


def fake_quantised(peaks=PEAKS, smoothed=(), **choices):
    """For `spellings.export`: quantisers on linear layers, on attention's operands and on a residual sum."""
    placed = {
        "split": lambda t: rounded(t.unflatten(-1, (spellings.HEADS, spellings.SIZE)).transpose(1, 2), 4.0),
        "shares": lambda scores: rounded(scores.softmax(-1), 1.0),
        "norm": lambda norm, a, b: norm(rounded(a, 2.0) + rounded(b, 7.0)),
    }
    module = spellings.Encoder(**placed | choices)
    for name, peak in peaks.items():
        linear = getattr(module, name)
        gains = 0.5 + torch.rand(linear.in_features) / 2 if name in smoothed else None
        setattr(module, name, QuantLinear(linear, peak, gains))
    return module
