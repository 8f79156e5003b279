#!/usr/bin/env python3
"""Times attention in Kernite and in PyTorch, which takes cuDNN on CUDA, or compares their results in f64.

    cargo build --release --example operations
    attention.py target/release/examples/operations --device cuda
    attention.py target/release/examples/operations --agreement

On the CPU the training shapes are cut to batch 1 and lengths of 1,024. Each timed result is also compared with
PyTorch's. Decoding is given as a share of the speed at which PyTorch copies memory.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections import defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from few_rows import copying_speed
from operations import TYPES, Kernite, error, parser, started

Tensors = dict[str, torch.Tensor]
MOST_ERROR = {torch.float64: 1e-12, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


class Shape(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    width: int
    causal: bool = False
    sharing: int = 1
    mask_rows: int = 0


TRAINING = {
    "4096x128": Shape(4, 16, 4096, 4096, 128),
    "4096x128-causal": Shape(4, 16, 4096, 4096, 128, causal=True),
    "2048x128-causal-gqa": Shape(8, 32, 2048, 2048, 128, causal=True, sharing=4),
    "1024x64-causal": Shape(16, 12, 1024, 1024, 64, causal=True),
    "197x64": Shape(128, 12, 197, 197, 64),
    "512x64-masked": Shape(32, 12, 512, 512, 64, mask_rows=512),
    "4096x40": Shape(4, 8, 4096, 4096, 40),
}
INFERENCE = {
    "vit-small": Shape(1, 6, 197, 197, 64),
    "whisper-tiny": Shape(1, 6, 1500, 1500, 64),
    "minilm": Shape(1, 12, 128, 128, 32, mask_rows=1),
    "gpt2-step": Shape(1, 12, 1, 512, 64),
}
DECODING = {"8192x128": Shape(8, 32, 1, 8192, 128), "8192x128-gqa": Shape(8, 32, 1, 8192, 128, sharing=4)}


def inputs(shape: Shape, dtype: torch.dtype, device: str) -> Tensors:
    """With the heads inside the length, as a projection leaves them, but for a cache."""

    def rows(heads: int, length: int) -> torch.Tensor:
        made = torch.randn(shape.batch, length, heads, shape.width, dtype=dtype, device=device).transpose(1, 2)
        return made.contiguous() if shape.queries == 1 else made

    shared = shape.heads // shape.sharing
    tensors = {"q": rows(shape.heads, shape.queries), "k": rows(shared, shape.keys), "v": rows(shared, shape.keys)}
    if shape.mask_rows:
        hidden = torch.rand(shape.batch, 1, shape.mask_rows, shape.keys, device=device) > 0.8
        tensors["bias"] = torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, -math.inf)
    return tensors


def attend(tensors: Tensors, causal: bool) -> torch.Tensor:
    q, k, v = (tensors[name] for name in "qkv")
    is_shared = k.shape[1] < q.shape[1]
    return F.scaled_dot_product_attention(q, k, v, tensors.get("bias"), is_causal=causal, enable_gqa=is_shared)


def check(name: str, ours: Tensors, theirs: Tensors) -> float:
    errors = {key: error(ours[key], value) for key, value in theirs.items()}
    if any(not errors[key] <= MOST_ERROR[value.dtype] for key, value in theirs.items()):
        raise SystemExit(f"{name} differs from PyTorch: {errors}")
    return max(errors.values())


def race(kernite: Kernite, name: str, shape: Shape, dtype: torch.dtype, engine: str | None) -> tuple[float, float, str]:
    """Kernite's seconds, PyTorch's, and the engines. A name that starts with "both" includes the backward pass."""
    tensors, training = inputs(shape, dtype, kernite.peer_device), name.startswith("both")
    settings = {"causal": shape.causal, "scale": shape.width**-0.5, "engine": engine}
    forward = kernite.run("attention", tensors, training=training, **settings)
    check(name, forward.outputs, {"out": attend(tensors, shape.causal)})
    if not training:
        return *kernite.contest(lambda: attend(tensors, shape.causal)), forward.engine
    forward_seconds, dout = kernite.seconds(), torch.randn_like(forward.outputs["out"])
    leaves = [tensors[name].requires_grad_() for name in "qkv"]

    def step() -> Tensors:
        return dict(zip(["dq", "dk", "dv"], torch.autograd.grad(attend(tensors, shape.causal), leaves, dout)))

    backward = kernite.run("attention", tensors | forward.outputs | {"dout": dout}, **settings)
    check(name, backward.outputs, step())
    ours, theirs = kernite.contest(step, turns=2)
    return forward_seconds + ours, theirs, f"{forward.engine}, {backward.engine}"


def time_all(kernite: Kernite, dtype: torch.dtype, only: str, engine: str | None) -> None:
    families = {"forward": TRAINING, "both": TRAINING, "inference": INFERENCE, "decoding": DECODING}
    speeds = defaultdict(list)
    for family, label, shape in [(family, *row) for family, rows in families.items() for row in rows.items()]:
        if only not in (name := f"{family}/{label}"):
            continue
        if kernite.peer_device == "cpu" and family != "inference":
            keys = shape.keys if family == "decoding" else min(shape.keys, 1024)
            shape = shape._replace(batch=1, queries=min(shape.queries, 1024), keys=keys)
        ours, theirs, engines = race(kernite, name, shape, dtype, engine)
        if family == "decoding":
            streamed = 2 * shape.batch * shape.heads // shape.sharing * shape.keys * shape.width * dtype.itemsize
            rate = f"{streamed / ours / copying_speed(kernite.peer_device):.0%} of memory speed"
        else:
            work = 4 * math.prod(shape[:5]) / (1 + shape.causal) * (3.5 if family == "both" else 1)
            rate = f"{work / ours / 1e9:,.0f} GFLOP/s"
        print(f"{name:28} {ours * 1e6:9,.0f} us {rate:>22}  speed {theirs / ours:5.2f}  {engines}", flush=True)
        speeds[family].append(theirs / ours)
    for family, each in speeds.items():
        print(f"{family}: speed {statistics.geometric_mean(each):.2f}, worst {min(each):.2f}")


def compare_all(kernite: Kernite, engine: str | None) -> None:
    """Odd lengths, strides with gaps, shared heads, and biases that hide whole rows."""
    worst, cases = 0.0, list(itertools.product([(1, 1), (1, 333), (67, 131), (197, 45)], ["plain", "causal", "bias"]))

    def spaced(*sizes: int) -> torch.Tensor:
        memory = torch.randn(*[size + 1 for size in sizes[:-1]], 2 * sizes[-1], dtype=torch.float64)
        return memory.to(kernite.peer_device)[:-1, :-1, :-1, ::2].transpose(1, 2)

    for (queries, keys), kind in cases:
        tensors = {"q": spaced(2, queries, 6, 37), "k": spaced(2, keys, 2, 37), "v": spaced(2, keys, 2, 19)}
        if kind == "bias":
            tensors["bias"] = spaced(1, queries, 6, keys)
            tensors["bias"][:, ::2, ::3] = tensors["bias"][..., 1::4] = -math.inf
        dout, leaves = spaced(2, queries, 6, 19), [tensor.requires_grad_() for tensor in tensors.values()]
        with sdpa_kernel(SDPBackend.MATH):
            out = attend(tensors, kind == "causal")
        gradients = {f"d{name}": gradient for name, gradient in zip(tensors, torch.autograd.grad(out, leaves, dout))}
        settings = {"causal": kind == "causal", "scale": 37**-0.5, "engine": engine}
        forward = kernite.run("attention", tensors, training=True, **settings).outputs
        backward = kernite.run("attention", tensors | forward | {"dout": dout}, dbias=True, **settings).outputs
        worst = max(worst, check(f"{queries} x {keys}, {kind}", forward | backward, {"out": out} | gradients))
    print(f"{len(cases)} cases agree with PyTorch, forward and backward, to {worst:.1e} of the largest value")


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--type", default="bf16", choices=["bf16", "f16", "f32", "f64"])
    arguments.add_argument("--engine", help="force this engine")
    arguments.add_argument("--agreement", action="store_true", help="compare results in f64, and time nothing")
    args = arguments.parse_args()
    torch.manual_seed(0)
    with started(args) as kernite:
        if args.agreement:
            return compare_all(kernite, args.engine)
        is_cudnn = kernite.peer_device == "cuda" and TYPES[args.type].itemsize == 2
        others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION] if is_cudnn else others):
            time_all(kernite, TYPES[args.type], args.only, args.engine)


if __name__ == "__main__":
    main()
