#!/usr/bin/env python3
"""Times matrix products in Kernite and in PyTorch, which calls cuBLAS on CUDA and its BLAS on the CPU.

    cargo build --release --example operations
    product.py target/release/examples/operations --device cuda --types f16,bf16,tf32,f32,f64

The shapes are squares, and the three passes of a transformer's linear layers. On the CPU each side is half as long.
Each timed result is also compared with PyTorch's.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator

import torch

from operations import TYPES, Kernite, error, parser, started

SIDES = [1024, 2048, 4096]
# name: (tokens, inputs, outputs)
LAYERS = {"vit-qkv": (12608, 768, 2304), "gpt2-down": (8192, 3072, 768), "llama-up": (2048, 4096, 11008)}
MOST_ERROR = {"f64": 1e-12, "f32": 1e-4, "tf32": 3e-3, "f16": 3e-3, "bf16": 2e-2}


def products(device: str, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    def matrix(*sizes: int) -> torch.Tensor:
        return torch.randn([size // (1 if device == "cuda" else 2) for size in sizes], device=device, dtype=dtype)

    for side in SIDES:
        yield "square", matrix(side, side), matrix(side, side)
    for name, (tokens, inputs, outputs) in LAYERS.items():
        x, w, dy = matrix(tokens, inputs), matrix(outputs, inputs), matrix(tokens, outputs)
        yield from [(f"{name} y", x, w.T), (f"{name} dx", dy, w), (f"{name} dw", dy.T, x)]


def race(kernite: Kernite, precision: str, name: str, a: torch.Tensor, b: torch.Tensor, tune: bool) -> float:
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    result, c = kernite.run("product", {"a": a, "b": b}, tf32=precision == "tf32", tune=tune), a @ b
    if not (found := error(result.outputs["c"], c)) < MOST_ERROR[precision]:
        raise SystemExit(f"{precision} {name}: an error of {found:.1e}")
    ours, theirs = kernite.contest(lambda: torch.mm(a, b, out=c))
    sizes, rate = f"{len(a)} x {len(b)} x {len(b.T)}", 2e-9 * c.numel() * len(b) / ours
    print(f"{precision:5}{name:13}{sizes:21}{rate:9,.0f} GFLOP/s  speed {theirs / ours:.2f}  {result.engine}")
    return theirs / ours


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--types", default="f32,f64", help=f"of {', '.join(MOST_ERROR)}")
    options.add_argument("--tune", action="store_true", help="time Kernite's engines and take the best")
    args = options.parse_args()
    with started(args) as kernite:
        for precision in args.types.split(","):
            cases = products(kernite.peer_device, TYPES.get(precision, torch.float32))
            speeds = [race(kernite, precision, *case, args.tune) for case in cases if args.only in case[0]]
            print(f"{precision}: a mean of {statistics.geometric_mean(speeds):.2f}, the least {min(speeds):.2f}")


if __name__ == "__main__":
    main()
