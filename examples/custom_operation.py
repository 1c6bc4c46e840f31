"""Teach fxsum what a custom operator costs."""

import torch

import fxsum


@torch.library.custom_op("mylib::low_rank", mutates_args=())
def low_rank(x: torch.Tensor, down: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return x @ down @ up


@low_rank.register_fake
def low_rank_shape(x, down, up):
    return x.new_empty(*x.shape[:-1], up.shape[1])


def model(x, down, up):
    return low_rank(x, down, up).relu()


shapes = (32, 1024), (1024, 16), (16, 1024)
print(*fxsum.analyze(model, *shapes).notes)


@fxsum.register_cost(low_rank)
def low_rank_cost(call):
    x, down, up = call.args
    return fxsum.Cost(macs=x.numel // x.shape[-1] * (down.numel + up.numel))


fxsum.summary(model, *shapes)
