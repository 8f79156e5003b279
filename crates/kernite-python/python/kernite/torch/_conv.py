"""Convolution, plain and transposed, and its gradients."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernite import Layer, Planner
from ._dispatch import CPU, Prepare, Run, layout, maker, producer


class Settings(NamedTuple):
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    @classmethod
    def of(cls, x: Tensor, *values: Any) -> "Settings":
        """One number stands for every axis."""
        return cls(*(each * (x.ndim - 2) if isinstance(each, list) and len(each) == 1 else each for each in values))


def has_half_hardware(dtype: torch.dtype) -> bool:
    """Whether oneDNN multiplies this type as it is. Kernite widens it to f32, which is slower."""
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float16 and bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())


def gives_channels_last(x: Tensor, w: Tensor, bias: Tensor | None, settings: Settings) -> bool:
    """The layout that PyTorch's kernel would give. Asking also has PyTorch check the arguments."""
    backend = torch._C._select_conv_backend(x, w, bias, *settings)
    return x.ndim > 3 and torch._C._conv_determine_backend_memory_format(x, w, backend) != torch.contiguous_format


def forward(planner: Planner, x: Tensor, w: Tensor, bias: Tensor | None, *values: Any) -> Run | None:
    if not x.is_floating_point() or has_half_hardware(x.dtype):
        return None
    settings = Settings.of(x, *values[:6])
    last = gives_channels_last(x, w, bias, settings)
    if settings.transposed:
        layer = planner.transposed(settings, layout(x), layout(w), settings.output_padding, last)
    else:
        layer = planner.conv(settings, layout(x), layout(w), None if bias is None else layout(bias), last)
    produce = producer(layer, maker(layer, x.dtype, last))
    if bias is None:
        return lambda x, w, *_: produce(x, w)
    if settings.transposed:
        along_channels = [-1] + [1] * (x.ndim - 2)
        return lambda x, w, bias, *_: produce(x, w).add_(bias.view(along_channels))
    return lambda x, w, bias, *_: produce(x, w, bias)


def backward(planner: Planner, dy: Tensor, x: Tensor, w: Tensor, _bias_sizes: object, *values: Any) -> Run | None:
    if not x.is_floating_point() or has_half_hardware(x.dtype):
        return None
    settings, (wants_dx, wants_dw, wants_db) = Settings.of(x, *values[:6]), values[6]
    last, transposed = gives_channels_last(x, w, None, settings), settings.transposed

    def gradient(layer: Layer, like: Tensor) -> Callable[..., Tensor]:
        if layer.outputs()[0][0] != list(like.shape):
            raise ValueError
        return producer(layer, maker(layer, like.dtype, last))

    dx = dw = db = None
    if wants_dx and transposed:
        dx = gradient(planner.conv(settings, layout(dy), layout(w), None, last), x)
    elif wants_dx:
        dx = gradient(planner.data_gradient(settings, layout(dy), layout(w), layout(x), last), x)
    if wants_dw:
        large, small = (dy, x) if transposed else (x, dy)
        dw = gradient(planner.filter_gradient(settings, layout(large), layout(small), layout(w), last), w)
    if wants_db:
        layer = planner.bias_gradient(layout(dy))
        db = producer(layer, functools.partial(torch.empty, dy.shape[1:2], dtype=dy.dtype, device=CPU))
    return lambda dy, x, w, *_: (dx and dx(dy, w), dw and (dw(dy, x) if transposed else dw(x, dy)), db and db(dy))


# Every convolution ends in the first, those of traced modules too.
OPERATORS: dict[str, Prepare] = {"_convolution": forward, "convolution_backward": backward}
