"""Batch norm and its gradients. PyTorch's instance norm is built on them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._kernite import Planner
from ._dispatch import CPU, HALVES, Prepare, Run, is_channels_last, layout, maker


def parameter_maker(x: Tensor, parameters: list[Tensor | None], epsilon: float) -> Callable[..., Tensor]:
    """Allocates one value for each channel. It raises for a batch norm that Kernite does not take."""
    dtype = torch.float32 if x.dtype in HALVES else x.dtype
    given = [each for each in parameters if each is not None]
    fits = all((each.dtype, each.shape) == (dtype, x.shape[1:2]) and each.is_contiguous() for each in given)
    # With no parameters, statistics have the type of x. With one value or no epsilon, PyTorch has rules of its own.
    if not fits or (x.dtype in HALVES and not given) or x.ndim < 2 or x.numel() <= x.shape[1] or epsilon <= 0:
        raise NotImplementedError
    return functools.partial(torch.empty, x.shape[1:2], dtype=dtype, device=CPU)


def gives_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and is_channels_last(x)


def forward(planner: Planner, x: Tensor, *values: Any) -> Run | None:
    scale, bias, mean, variance, training, _, epsilon = values
    tracks = mean is not None
    if tracks != (variance is not None) or not (tracks or training):
        return None
    small, last = parameter_maker(x, [scale, bias, mean, variance], epsilon), gives_channels_last(x)
    layer = planner.norm(epsilon, layout(x), training, tracks, last)
    make, ones, zeros = maker(layer, x.dtype, last), small().fill_(1), small().fill_(0)

    def run(x: Tensor, scale: Tensor | None, bias: Tensor | None, *values: Any) -> tuple[Tensor, Tensor, Tensor]:
        mean, variance, _, momentum, _ = values
        y, inputs = make(), [x, ones if scale is None else scale, zeros if bias is None else bias]
        if not training:
            layer.run([each.data_ptr() for each in (*inputs, mean, variance, y)])
            return y, ones.new_empty(0), ones.new_empty(0)
        results = y, small(), small()
        layer.run([each.data_ptr() for each in (*inputs, *results, mean, variance) if each is not None], momentum)
        return results

    return run


def backward(planner: Planner, dy: Tensor, x: Tensor, scale: Tensor | None, *values: Any) -> Run | None:
    training, epsilon, wanted = values[4:]
    # The saved statistics follow the running ones.
    statistics = slice(2, 4) if training else slice(0, 2)
    if any(each is None for each in values[statistics]):
        return None
    small, last = parameter_maker(x, [scale, *values[statistics]], epsilon), gives_channels_last(x)
    layer = planner.norm_gradient(epsilon, layout(x), layout(dy), training, last)
    make, ones = maker(layer, x.dtype, last), small().fill_(1)

    def run(dy: Tensor, x: Tensor, scale: Tensor | None, *values: Any) -> tuple[Tensor | None, ...]:
        results = make(), small(), small()
        layer.run(
            [each.data_ptr() for each in (x, dy, ones if scale is None else scale, *values[statistics], *results)]
        )
        return tuple(result if is_wanted else None for result, is_wanted in zip(results, wanted))

    return run


OPERATORS: dict[str, Prepare] = {"native_batch_norm": forward, "native_batch_norm_backward": backward}
