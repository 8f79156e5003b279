"""What every replaced kernel shares: preparing once for each shape, and leaving the rest to PyTorch."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from .._kernite import Layer, Planner

# Takes an operator's arguments and gives its results.
Run = Callable[..., Any]
# Takes a planner and the arguments, of which only layouts and settings may matter. None leaves them to PyTorch.
Prepare = Callable[..., Run | None]

TYPES = {torch.float32: "f32", torch.float64: "f64", torch.float16: "f16", torch.bfloat16: "bf16"}
HALVES = (torch.float16, torch.bfloat16)
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
CPU = torch.device("cpu")
# For each operator. Past this, its plans are dropped and made again as they are needed.
MOST_SHAPES = 2048
# Momentum may change with every step, and decides nothing about a plan.
RUN_TIME_ARGUMENT = {"native_batch_norm": 6}


@functools.cache
def open_mp() -> list[int]:
    """The entry points of the OpenMP library that PyTorch itself has loaded."""
    try:
        library = ctypes.CDLL(torch._C.__file__)
        functions = [library.GOMP_parallel, library.omp_get_thread_num]
    except AttributeError as fault:
        raise RuntimeError("kernite.torch needs a PyTorch that runs on OpenMP, as those for Linux do") from fault
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]


def layout(tensor: Tensor) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
    if tensor.dtype not in TYPES or tensor.numel() == 0:
        raise NotImplementedError
    return TYPES[tensor.dtype], tuple(tensor.shape), tensor.stride()


def is_channels_last(tensor: Tensor) -> bool:
    return suggest_memory_format(tensor) != torch.contiguous_format


def maker(layer: Layer, dtype: torch.dtype, channels_last: bool) -> Callable[[], Tensor]:
    """Allocates the layer's main output, as PyTorch's own kernel would."""
    sizes = layer.outputs()[0][0]
    form = CHANNELS_LAST[len(sizes)] if channels_last else torch.contiguous_format
    return functools.partial(torch.empty, sizes, dtype=dtype, device=CPU, memory_format=form)


def producer(layer: Layer, make: Callable[[], Tensor]) -> Callable[..., Tensor]:
    """A function from the inputs of a layer with one output to that output."""

    def produce(*inputs: Tensor) -> Tensor:
        output = make()
        layer.run([tensor.data_ptr() for tensor in (*inputs, output)])
        return output

    return produce


def kernel(name: str, prepare: Prepare) -> Run:
    """The kernel for `aten::name`. PyTorch's must still be the one that is registered."""
    original = torch.library.get_kernel(f"aten::{name}", "CPU")
    # The dispatcher leaves out the last arguments where they have their default values.
    defaults = tuple(argument.default_value for argument in getattr(torch.ops.aten, name).default._schema.arguments)
    unkeyed = RUN_TIME_ARGUMENT.get(name)
    known: dict[tuple[object, ...], Run | None] = {}

    def prepared(threads: int, arguments: tuple[Any, ...]) -> Run | None:
        try:
            return prepare(Planner(threads, open_mp()), *arguments)
        except (ValueError, OverflowError, RuntimeError):
            # PyTorch's kernel either takes these arguments or raises the error that its callers expect.
            return None

    def call(keys: object, *given: Any) -> Any:
        arguments = given + defaults[len(given) :]
        threads = torch.get_num_threads()
        parts = [
            (each.dtype, each.shape, each.stride())
            if isinstance(each, Tensor)
            else (tuple(each) if type(each) is list else each)
            for each in arguments
        ]
        if unkeyed:
            del parts[unkeyed]
        key = (threads, *parts)
        run = known.get(key, prepared)
        if run is prepared:
            if len(known) >= MOST_SHAPES:
                known.clear()
            run = known[key] = prepared(threads, arguments)
        return run(*arguments) if run else original.call_boxed(keys, *given)

    # torch.compile must not trace into a kernel.
    untraced: Run = torch.compiler.disable(call)
    return untraced
