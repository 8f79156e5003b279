#!/usr/bin/env python3
"""Times products of a few rows by a large matrix in Kernite and in PyTorch, as shares of the speed of memory.

    cargo build --release --example few_rows
    few_rows.py target/release/examples/few_rows --device cuda --rows 1,8

Each product has a matrix of its own, so that no cache serves it. The speed of memory is that of PyTorch's large copy,
counting the bytes read and those written.
"""

from __future__ import annotations

import argparse
import subprocess

import torch

from timing import seconds

BURST_BYTES = 1 << 30
TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def copying_speed(device: str) -> float:
    source = torch.randn(BURST_BYTES // 8, device=device)
    target = torch.empty_like(source)
    return BURST_BYTES / seconds(device, lambda: torch.neg(source, out=target))


def peer_seconds(device: str, dtype: torch.dtype, rows: int, depth: int, columns: int, order: str) -> float:
    count = min(max(BURST_BYTES // (depth * columns * dtype.itemsize), 1), 256)
    stored = torch.randn(count, depth * columns, device=device, dtype=dtype)
    matrices = stored.view(count, depth, columns) if order == "kn" else stored.view(count, columns, depth).mT
    a, c = (torch.randn(rows, size, device=device, dtype=dtype) for size in (depth, columns))
    return seconds(device, lambda: [torch.mm(a, b, out=c) for b in matrices]) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("example", help="the built example, such as target/release/examples/few_rows")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rows", default="1,8")
    parser.add_argument("--depth", type=int, default=4096)
    parser.add_argument("--columns", type=int, default=4096)
    args = parser.parse_args()
    if args.device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())
    command = [args.example, args.device, args.rows, str(args.depth), str(args.columns)]
    _, *lines = subprocess.check_output(command, text=True).splitlines()
    speed = copying_speed(args.device)
    print(f"a copy moves {speed / 1e9:,.0f} GB/s")
    for line in lines:
        name, rows, order, micros, _, engine = line.split()
        elements = int(rows) * (args.depth + args.columns) + args.depth * args.columns
        least, ours = elements * TYPES[name].itemsize / speed, float(micros) / 1e6
        peer = peer_seconds(args.device, TYPES[name], int(rows), args.depth, args.columns, order)
        print(f"{name:4} {rows:>2} {order}  {micros:>8} us  {least / ours:4.0%} of memory speed", end="  ")
        print(f"speed {peer / ours:4.2f}  {engine}", flush=True)


if __name__ == "__main__":
    main()
