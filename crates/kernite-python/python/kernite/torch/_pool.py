"""Max and average pooling, and their gradients. PyTorch runs the 1-D ones as 2-D."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernite import Planner
from ._dispatch import CPU, HALVES, Prepare, Run, is_channels_last, layout, maker, producer


class Settings(NamedTuple):
    window: list[int]
    stride: list[int]
    padding: list[int]
    ceil_mode: bool
    count_padding: bool | None


def settings_of(rank: int, x: Tensor, lists: tuple[list[int], ...], ceil_mode: bool, counts: bool | None) -> Settings:
    window, stride, padding = (each * rank if len(each) == 1 else each for each in lists)
    if x.ndim != rank + 2 or any(2 * pad > size for pad, size in zip(padding, window)):
        raise NotImplementedError
    return Settings(window, stride or window, padding, ceil_mode, counts)


def maximum_settings(rank: int, x: Tensor, *values: Any) -> Settings:
    if set(values[3]) != {1} or len(values[3]) not in (1, rank):
        raise NotImplementedError("dilation")
    return settings_of(rank, x, values[:3], values[4], None)


def average_settings(rank: int, x: Tensor, *values: Any) -> Settings:
    settings = settings_of(rank, x, values[:3], values[3], values[4])
    refused_in_3d = x.dtype in HALVES or any(size < window for size, window in zip(x.shape[2:], settings.window))
    if values[5] is not None or (rank == 3 and refused_in_3d):
        raise NotImplementedError
    return settings


def maximum(rank: int, planner: Planner, x: Tensor, *values: Any) -> Run:
    last = is_channels_last(x)
    layer = planner.pool_with_indices(maximum_settings(rank, x, *values), layout(x), last)
    make, make_indices = maker(layer, x.dtype, last), maker(layer, torch.int64, last)
    make_narrow = functools.partial(torch.empty_strided, *layer.outputs()[1], dtype=torch.int32, device=CPU)

    def run(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
        y, indices = make(), make_narrow()
        layer.run([x.data_ptr(), y.data_ptr(), indices.data_ptr()])
        return y, make_indices().copy_(indices)

    return run


def maximum_backward(rank: int, planner: Planner, dy: Tensor, x: Tensor, *values: Any) -> Run | None:
    if values[5].dtype != torch.int64:
        return None
    last, narrow = is_channels_last(x), layout(torch.empty_like(values[5], dtype=torch.int32))
    layer = planner.unpool(maximum_settings(rank, x, *values), layout(dy), narrow, layout(x), last)
    produce = producer(layer, maker(layer, x.dtype, last))
    make_narrow = functools.partial(torch.empty_strided, *narrow[1:], dtype=torch.int32, device=CPU)
    return lambda dy, *rest: produce(dy, make_narrow().copy_(rest[-1]))


def average(rank: int, planner: Planner, x: Tensor, *values: Any) -> Run:
    last = rank == 2 and is_channels_last(x)
    layer = planner.pool(average_settings(rank, x, *values), layout(x), last)
    produce = producer(layer, maker(layer, x.dtype, last))
    return lambda x, *_: produce(x)


def average_backward(rank: int, planner: Planner, dy: Tensor, x: Tensor, *values: Any) -> Run:
    last = rank == 2 and is_channels_last(x)
    layer = planner.pool_gradient(average_settings(rank, x, *values), layout(x), layout(dy), last)
    produce = producer(layer, maker(layer, x.dtype, last))
    return lambda dy, x, *_: produce(x, dy)


OPERATORS: dict[str, Prepare] = {
    name: functools.partial(prepare, rank)
    for rank in (2, 3)
    for name, prepare in list[tuple[str, Prepare]](
        [
            (f"max_pool{rank}d_with_indices", maximum),
            (f"max_pool{rank}d_with_indices_backward", maximum_backward),
            (f"avg_pool{rank}d", average),
            (f"avg_pool{rank}d_backward", average_backward),
        ]
    )
}
