#!/usr/bin/env python3
"""Times the product of two square matrices in Kernite and in PyTorch, in strict f32 and in f64.

    cargo build --release --example product
    product.py target/release/examples/product --device cuda --side 4096

PyTorch calls cuBLAS on CUDA and its BLAS on the CPU, where oneDNN's f32 product is timed too. All sides are timed
alike: the best of five bursts of four products.
"""

from __future__ import annotations

import argparse
import subprocess
import time
from collections.abc import Callable

import torch

BURST = 4


def peers(device: str, dtype: torch.dtype, side: int) -> dict[str, Callable[[], object]]:
    a = torch.arange(side * side, dtype=torch.float64, device=device).sin().float().to(dtype).view(side, side)
    b, c = a.clone(), a @ a
    products: dict[str, Callable[[], object]] = {"PyTorch": lambda: torch.mm(a, b, out=c)}
    if (device, dtype) == ("cpu", torch.float32):
        x, w = a.to_mkldnn(), b.to_mkldnn()
        products["oneDNN"] = lambda: torch.nn.functional.linear(x, w)
    return products


def gflops(product: Callable[[], object], device: str, side: int) -> float:
    synchronize = torch.get_device_module(device).synchronize

    def burst() -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(BURST):
            product()
        synchronize()
        return time.perf_counter() - start

    return 2e-9 * side**3 * BURST / min(burst() for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("example", help="the built example, such as target/release/examples/product")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--side", type=int, default=2048)
    args = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = False
    for line in subprocess.check_output([args.example, args.device, str(args.side)], text=True).splitlines():
        name, ours, _ = line.split()
        for peer, product in peers(args.device, {"f32": torch.float32, "f64": torch.float64}[name], args.side).items():
            theirs = gflops(product, args.device, args.side)
            print(f"{name}: Kernite {ours} GFLOP/s, {peer} {theirs:.1f}, speed {float(ours) / theirs:.2f}")


if __name__ == "__main__":
    main()
