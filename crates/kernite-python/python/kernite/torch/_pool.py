"""Max and average pooling. PyTorch runs the 1-D ones as 2-D.

Its channels-last kernels are vectorised, and its gradient of a maximum only follows the indices. Those are as fast as
Kernite's or faster, so they stay.
"""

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
    # A 3-D average has no channels-last kernel.
    if is_channels_last(x) and (rank == 2 or counts is None):
        raise NotImplementedError
    return Settings(window, stride or window, padding, ceil_mode, counts)


def average_settings(rank: int, x: Tensor, *values: Any) -> Settings:
    settings = settings_of(rank, x, values[:3], values[3], values[4])
    refused_in_3d = x.dtype in HALVES or any(size < window for size, window in zip(x.shape[2:], settings.window))
    if values[5] is not None or (rank == 3 and refused_in_3d):
        raise NotImplementedError
    return settings


def maximum(rank: int, planner: Planner, x: Tensor, *values: Any) -> Run | None:
    if values[3] not in ([1], [1] * rank):
        return None
    layer = planner.pool_with_indices(settings_of(rank, x, values[:3], values[4], None), layout(x))
    make, make_indices = maker(layer, x.dtype, False), maker(layer, torch.int64, False)
    make_narrow = functools.partial(torch.empty_strided, *layer.outputs()[1], dtype=torch.int32, device=CPU)

    def run(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
        y, indices = make(), make_narrow()
        layer.run([x.data_ptr(), y.data_ptr(), indices.data_ptr()])
        return y, make_indices().copy_(indices)

    return run


def average(rank: int, planner: Planner, x: Tensor, *values: Any) -> Run:
    layer = planner.pool(average_settings(rank, x, *values), layout(x))
    produce = producer(layer, maker(layer, x.dtype, False))
    return lambda x, *_: produce(x)


def average_backward(rank: int, planner: Planner, dy: Tensor, x: Tensor, *values: Any) -> Run:
    layer = planner.pool_gradient(average_settings(rank, x, *values), layout(x), layout(dy))
    produce = producer(layer, maker(layer, x.dtype, False))
    return lambda dy, x, *_: produce(x, dy)


OPERATORS: dict[str, Prepare] = {
    name: functools.partial(prepare, rank)
    for rank in (2, 3)
    for name, prepare in list[tuple[str, Prepare]](
        [
            (f"max_pool{rank}d_with_indices", maximum),
            (f"avg_pool{rank}d", average),
            (f"avg_pool{rank}d_backward", average_backward),
        ]
    )
}
