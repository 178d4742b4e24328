"""A one-layer encoder whose every part can be spelled another way, as hand-written models do."""

import math
import warnings

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, SIZE, LONGEST, WORDS = 32, 2, 16, 100, 100


def additive_mask(fill):
    return lambda scores, ids, mask: scores + torch.where(mask[:, None, None, :] != 0, 0.0, fill)


def window(reach):
    def apply(scores, ids, mask):
        position = torch.arange(ids.shape[1])
        return scores.masked_fill(((position - position[:, None]).abs() > reach) | (mask[:, None, None] == 0), -1e9)

    return apply


def masked_mean(x, mask):
    weights = mask.unsqueeze(-1).expand(x.size()).float()
    return (x * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


class Encoder(nn.Module):
    def __init__(self, **choices):
        super().__init__()
        torch.manual_seed(0)
        self.choices = choices
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, choices.get("bias", True)) for _ in range(4))
        self.qkv, self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, choices.get("epsilon", 1e-12)) for _ in range(3))
        for parameter in self.norms.parameters():
            parameter.data += 0.1 * torch.randn(WIDTH)

    def forward(self, ids, mask):
        pick, (batch, length) = self.choices.get, ids.shape
        places = pick("positions", lambda table, n: table(torch.arange(n)))(self.positions, length)
        x = self.norms[0](self.words(pick("ids", lambda ids: ids)(ids)) + places)
        project = pick("project", lambda layer, x: layer(x))
        parts = self.qkv(x).chunk(3, -1) if pick("merged") else [project(each, x) for each in (self.q, self.k, self.v)]
        q, k, v = map(pick("split", lambda t: t.view(batch, length, HEADS, SIZE).transpose(1, 2)), parts)
        if pick("bmm"):
            q, k, v = (t.reshape(batch * HEADS, length, SIZE) for t in (q, k, v))
        scores = pick("scale", lambda s: s / math.sqrt(SIZE))(q @ k.transpose(-1, -2))
        scores = pick("mask", additive_mask(-1e4))(scores.view(batch, HEADS, length, length), ids, mask)
        shares = pick("shares", lambda s: s.softmax(-1))(scores)
        context = (shares.view(-1, length, length) if pick("bmm") else shares) @ v
        merge = pick("merge", lambda c: c.transpose(1, 2))
        tokens = (batch * length,) if pick("flat") else (batch, length)
        context = merge(context.view(batch, HEADS, length, SIZE)).reshape(*tokens, WIDTH)
        restore = (lambda rows: rows.view(batch, length, WIDTH)) if pick("flat") else (lambda rows: rows)
        x = pick("norm", lambda norm, a, b: norm(a + b))(self.norms[1], restore(self.out(context)), x)
        linear = self.up(x.flatten(0, 1) if pick("flat") else x)
        x = self.norms[2](x + restore(self.down(pick("activation", functional.gelu)(linear))))
        inner = {"linear": linear, "q": parts[0], "shares": shares, "context": context}
        return pick("head", lambda x, mask: x)(x, mask), *([inner[pick("expose")]] if pick("expose") else [])


def export(path, opset=17, module=None, **choices):
    example = (torch.randint(2, WORDS, (2, 9)), torch.ones(2, 9, dtype=torch.int64))
    names = ["input_ids", "attention_mask"]
    axes = {name: {0: "batch", 1: "sequence"} for name in names}
    with warnings.catch_warnings(action="ignore"):
        module = (module or Encoder(**choices)).eval()
        torch.onnx.export(
            module, example, path, input_names=names, dynamic_axes=axes, opset_version=opset, dynamo=False
        )
    return path
