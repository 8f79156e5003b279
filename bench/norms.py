#!/usr/bin/env python3
"""Times norms, resizing and the grid sampler in Kernite and in PyTorch, or compares their results in f64.

    cargo build --release --example operations
    norms.py target/release/examples/operations --device cuda --type bf16
    norms.py target/release/examples/operations --agreement

Each row gives the bytes of its operands over its time, as a share of the speed at which PyTorch copies memory, and its
speed beside PyTorch's. Each timed result is also compared with PyTorch's. On CUDA the batches are 8 times as large, and
PyTorch gives the sampler to cuDNN unless the type is bf16.
"""

from __future__ import annotations

import ctypes
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from few_rows import copying_speed
from operations import TYPES, Kernite, error, parser, started

Tensors = dict[str, torch.Tensor]
Maker = Callable[..., torch.Tensor]
MOST_ERROR = {torch.float64: 1e-12, torch.float32: 1e-3, torch.float16: 1e-1, torch.bfloat16: 3e-1}
SAVED = {"mean": "the saved mean", "the inverse deviation": "the saved inverse deviation"}


@dataclass
class Case:
    operation: str
    tensors: Tensors
    settings: dict[str, Any]
    peer: Callable[[], torch.Tensor]
    output: str = "y"


def norm(make: Maker, sizes: list[int], kind: str, over: Any, residual: bool = False, silu: bool = False) -> Case:
    x = make(*sizes)
    small = [sizes[1]] if kind == "group" else [sizes[axis] for axis in over]
    tensors = {"x": x} | {name: x.new_empty(small).normal_() for name in ["scale", "bias"][: 1 + (kind != "rms")]}
    tensors |= {"residual": make(*sizes)} if residual else {}

    def peer() -> torch.Tensor:
        summed, scale = x + tensors["residual"] if residual else x, tensors["scale"]
        if kind == "group":
            y = F.group_norm(summed, over, scale, tensors["bias"])
        else:
            last = list(range(-len(over), 0))
            rows = summed.movedim(over, last)
            y = (
                F.rms_norm(rows, small, scale, 1e-5)
                if kind == "rms"
                else F.layer_norm(rows, small, scale, tensors["bias"])
            )
            y = y.movedim(last, over)
        return F.silu(y) if silu else y

    return Case("norm", tensors, {"kind": kind, "over": over, "silu": silu}, peer)


def resize(make: Maker, sizes: list[int], size: list[int], mode: str, **others: bool) -> Case:
    x, settings = make(*sizes), {"size": size, "mode": mode, "antialias": False} | others
    return Case("resize", {"x": x}, settings, lambda: F.interpolate(x, **settings))


def grid_sample(x: torch.Tensor, grid: torch.Tensor, **others: Any) -> Case:
    settings = {"mode": "bilinear", "padding_mode": "zeros", "align_corners": True} | others
    return Case("grid sample", {"x": x, "grid": grid}, settings, lambda: F.grid_sample(x, grid, **settings))


def affine_grid(theta: torch.Tensor, size: list[int], align_corners: bool = True) -> Case:
    def peer() -> torch.Tensor:
        return F.affine_grid(theta, [len(theta), 1, *size], align_corners)

    return Case("affine grid", {"theta": theta}, {"size": size, "align_corners": align_corners}, peer, "grid")


def check(name: str, ours: Tensors, theirs: Tensors) -> float:
    errors = {key: error(ours[key], value) for key, value in theirs.items()}
    if any(not errors[key] <= MOST_ERROR[value.dtype] for key, value in theirs.items()):
        raise SystemExit(f"{name} differs from PyTorch: {errors}")
    return max(errors.values())


def passes(kernite: Kernite, case: Case) -> Iterator[tuple[str, Tensors, Tensors, Callable[[], Tensors]]]:
    """Runs each pass that is asked for. Gives its name, Kernite's inputs and outputs, and PyTorch's way to those."""
    forward = kernite.run(case.operation, case.tensors, **case.settings).outputs
    yield "forward", case.tensors, forward, lambda: {case.output: case.peer()}
    if case.settings.get("silu") or "residual" in case.tensors:
        return
    leaves = [tensor.requires_grad_() for tensor in case.tensors.values()]
    result, upstream = case.peer(), torch.randn_like(forward[case.output])
    given = {f"d{case.output}": upstream} | {name: forward[saved] for name, saved in SAVED.items() if saved in forward}

    def gradients() -> Tensors:
        each = torch.autograd.grad(result, leaves, upstream, retain_graph=True)
        return {f"d{name}": gradient for name, gradient in zip(case.tensors, each)}

    backward = kernite.run(case.operation, case.tensors | given, **case.settings).outputs
    reads_inputs = case.operation in ("norm", "grid sample")
    yield "backward", given | (case.tensors if reads_inputs else {}), backward, gradients


def timed_cases(dtype: torch.dtype, device: str) -> dict[str, Callable[[], Case]]:
    """Each norm's input is about twice the size of a processor's last cache."""
    batch = 8 if device == "cuda" else 1

    def plain(first: int, *sizes: int) -> torch.Tensor:
        return torch.randn(first * batch, *sizes, dtype=dtype, device=device)

    def packed(*sizes: int) -> torch.Tensor:
        return plain(*sizes).contiguous(memory_format=torch.channels_last)

    def theta() -> torch.Tensor:
        return torch.eye(2, 3, dtype=dtype, device=device) + 0.2 * plain(32, 2, 3)

    def warp(make: Maker) -> Case:
        """The grid's gradient jumps at each pixel, so the points are ones that both sides locate exactly."""
        return grid_sample(make(32, 64, 128, 128), (affine_grid(theta(), [96, 96]).peer() * 1024).round() / 1024)

    return {
        "norm/layer-768": lambda: norm(plain, [104, 197, 768], "layer", [2]),
        "norm/layer-96": lambda: norm(plain, [56, 3136, 96], "layer", [2]),
        "norm/layer-1024-residual": lambda: norm(plain, [16, 1024, 1024], "layer", [2], residual=True),
        "norm/rms-4096": lambda: norm(plain, [4, 1024, 4096], "rms", [2]),
        "norm/layer-channels-nchw": lambda: norm(plain, [56, 96, 56, 56], "layer", [1]),
        "norm/group-nchw": lambda: norm(plain, [12, 320, 64, 64], "group", 32),
        "norm/group-nhwc": lambda: norm(packed, [12, 320, 64, 64], "group", 32),
        "norm/group-nhwc-silu": lambda: norm(packed, [12, 320, 64, 64], "group", 32, silu=True),
        "norm/instance-nchw": lambda: norm(plain, [16, 64, 128, 128], "group", 64),
        "norm/instance-nhwc": lambda: norm(packed, [16, 64, 128, 128], "group", 64),
        "resize/nearest-nchw": lambda: resize(plain, [8, 256, 40, 40], [80, 80], "nearest"),
        "resize/nearest-nhwc": lambda: resize(packed, [8, 256, 40, 40], [80, 80], "nearest"),
        "resize/bilinear-nchw": lambda: resize(plain, [8, 128, 64, 64], [128, 128], "bilinear"),
        "resize/bilinear-nhwc": lambda: resize(packed, [8, 128, 64, 64], [128, 128], "bilinear"),
        "resize/logits-nhwc": lambda: resize(packed, [2, 21, 65, 65], [520, 520], "bilinear"),
        "resize/bicubic-nchw": lambda: resize(plain, [8, 3, 256, 256], [640, 640], "bicubic"),
        "resize/antialiased-nchw": lambda: resize(plain, [2, 3, 1080, 1920], [224, 224], "bilinear", antialias=True),
        "sampler/warp-nchw": lambda: warp(plain),
        "sampler/warp-nhwc": lambda: warp(packed),
        "sampler/affine-grid": lambda: affine_grid(theta(), [96, 96]),
    }


def time_all(kernite: Kernite, dtype: torch.dtype, only: str) -> None:
    families: dict[str, list[tuple[float, float]]] = defaultdict(list)
    copying = max(copying_speed(kernite.peer_device) for _ in range(3))
    print(f"PyTorch copies {copying / 1e9:.0f} GB/s")
    for label, case in timed_cases(dtype, kernite.peer_device).items():
        if only not in label:
            continue
        for direction, inputs, outputs, peer in passes(kernite, case()):
            check(name := f"{label} {direction}", outputs, peer())
            ours, theirs = kernite.contest(peer, turns=1)
            share = sum(tensor.nbytes for tensor in [*inputs.values(), *outputs.values()]) / ours / copying
            print(
                f"{name:38} {ours * 1e6:8,.0f} us {share:5.0%} of memory speed  speed {theirs / ours:5.2f}", flush=True
            )
            families[f"{label.split('/')[0]} {direction}"].append((share, theirs / ours))
    for family, rows in families.items():
        share, speed = (statistics.geometric_mean(column) for column in zip(*rows))
        print(f"{family}: {share:.0%} of memory speed, worst {min(rows)[0]:.0%}; speed {speed:.2f}")


def odd_cases(device: str) -> Iterator[Case]:
    """Odd sizes, and strides with gaps in another order."""

    def spaced(*sizes: int) -> torch.Tensor:
        memory = torch.randn(*[2 * size + 1 for size in reversed(sizes)], dtype=torch.float64, device=device)
        return memory[(slice(1, None, 2),) * len(sizes)].permute(*reversed(range(len(sizes)))).detach()

    for kind, over in [("layer", [3]), ("layer", [1]), ("layer", [2, 3]), ("rms", [3]), ("group", 3), ("group", 15)]:
        for is_fused in [False, True]:
            yield norm(spaced, [3, 15, 7, 37], kind, over, residual=is_fused, silu=is_fused)
    for size, align_corners in itertools.product([[23, 5], [1, 31]], [False, True]):
        for mode in ["bilinear", "bicubic"]:
            yield resize(spaced, [2, 3, 11, 13], size, mode, align_corners=align_corners)
        yield resize(spaced, [2, 3, 11], size[:1], "linear", align_corners=align_corners)
        yield resize(spaced, [2, 3, 5, 11, 13], [7, *size], "trilinear", align_corners=align_corners)
        yield resize(spaced, [2, 3, 11, 13], size, "nearest-exact" if align_corners else "nearest")
        yield resize(spaced, [2, 3, 41, 53], size, "bicubic" if align_corners else "bilinear", antialias=True)
    for mode, padding, align_corners in itertools.product(
        ["bilinear", "nearest"], ["zeros", "border", "reflection"], [False, True]
    ):
        yield grid_sample(
            spaced(2, 5, 7, 9), spaced(2, 11, 13, 2), mode=mode, padding_mode=padding, align_corners=align_corners
        )
    yield from (affine_grid(spaced(3, 2, 3), [7, 11], align_corners) for align_corners in [False, True])


def compare_all(kernite: Kernite) -> None:
    errors = [
        check(f"{case.operation} {direction} with {case.settings}", outputs, peer())
        for case in odd_cases(kernite.peer_device)
        for direction, _, outputs, peer in passes(kernite, case)
    ]
    print(f"{len(errors)} passes agree with PyTorch to {max(errors):.1e} of the largest value")


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks, or PyTorch's time would mostly be page faults in each new result."""
    most_mappings, trim_threshold, mallopt = -4, -1, ctypes.CDLL("libc.so.6").mallopt
    mallopt(most_mappings, 0)
    mallopt(trim_threshold, -1)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--type", default="f32", choices=["bf16", "f16", "f32", "f64"])
    arguments.add_argument("--agreement", action="store_true", help="compare results in f64, and time nothing")
    args = arguments.parse_args()
    torch.manual_seed(0)
    with started(args) as kernite:
        if args.agreement:
            return compare_all(kernite)
        keep_freed_memory()
        time_all(kernite, TYPES[args.type], args.only)


if __name__ == "__main__":
    main()
