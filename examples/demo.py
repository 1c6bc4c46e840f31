"""Summarise a language model of 70 billion parameters, written in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn

import fxsum


class Attention(nn.Module):
    def __init__(self, width, heads, kv_heads):
        super().__init__()
        self.head_size = width // heads
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, kv_heads * self.head_size, bias=False)
        self.value = nn.Linear(width, kv_heads * self.head_size, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x):
        q, k, v = (
            project(x).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2)), (k, v)


class MLP(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, width, hidden, heads, kv_heads):
        super().__init__()
        self.norm1, self.attention = nn.RMSNorm(width), Attention(width, heads, kv_heads)
        self.norm2, self.mlp = nn.RMSNorm(width), MLP(width, hidden)

    def forward(self, x):
        mixed, cache = self.attention(self.norm1(x))
        x = x + mixed
        return x + self.mlp(self.norm2(x)), cache


class LanguageModel(nn.Module):
    def __init__(self, words=128_256, width=8192, hidden=28_672, layers=80, heads=64, kv_heads=8):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.blocks = nn.ModuleList(Block(width, hidden, heads, kv_heads) for _ in range(layers))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, words, bias=False)

    def forward(self, tokens):
        x, caches = self.embed(tokens), []
        for block in self.blocks:
            x, cache = block(x)
            caches.append(cache)
        return self.head(self.norm(x)), caches


if __name__ == "__main__":
    with fxsum.empty_weights():
        model = LanguageModel()
    fxsum.summary(model, (1, 8192), dtype=torch.bfloat16)
