#!/usr/bin/env python3
"""Runs `kernite bench` over layers.py, and compares the algorithms with each other and the default with the fastest.

algorithms.py target/release/kernite --only '3x3-128 |13x13'
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import subprocess
from collections import defaultdict

from layers import CONVOLUTIONS, OTHER_CONVOLUTIONS, Convolution

FAMILIES = ["winograd", "winograd-nonfused", "fft", "fft-tiled"]


def problem(layer: Convolution) -> list[str]:
    channels, size, *rest = layer
    keys = ["c", "size", "k", "window", "stride", "pad", "dilation", "groups"]
    return [f"{key}={value}" for key, value in zip(keys, [channels, "x".join(map(str, size)), *rest])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernite")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--config", default="f32-nhwc", help="f32|tf32|f64|f16|bf16, a dash, nchw|nhwc")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--only", default="", help="a regular expression over names such as 'dense/3x3-64 wgrad'")
    args = parser.parse_args()
    command = [args.kernite, "bench", "--json", "--engines", f"--device={args.device}", *args.config.split("-")]

    print(f"{'speed beside implicit GEMM':42}{'  '.join(FAMILIES)}  the default's share of the fastest")
    shares: list[float] = []
    errors: dict[str, float] = defaultdict(float)
    for name, layer in (CONVOLUTIONS | OTHER_CONVOLUTIONS).items():
        for which in ["fwd", "dgrad", "wgrad"]:
            if not re.search(args.only, f"{name} {which}"):
                continue
            report = json.loads(subprocess.check_output([*command, which, f"n={args.batch}", *problem(layer)]))
            runs = sorted((run for run in report["algorithms"] if "seconds" in run), key=lambda run: run["seconds"])
            best = {run["algorithm"]: run["seconds"] for run in reversed(runs)}
            for run in runs:
                errors[run["algorithm"]] = max(errors[run["algorithm"]], run["error"])
            default = next(run for run in runs if run["default"])
            shares.append(runs[0]["seconds"] / default["seconds"])
            speeds = {family: f"{best['implicit-gemm'] / seconds:.2f}" for family, seconds in best.items()}
            cells = "  ".join(f"{speeds.get(family, '-'):>{len(family)}}" for family in FAMILIES)
            choice = f"{default['engine']} for {runs[0]['engine']}" if shares[-1] < 0.95 else default["engine"]
            print(f"{name + ' ' + which:42}{cells}  {shares[-1]:.2f} {choice}", flush=True)
    if not shares:
        parser.error(f"no layer matches {args.only!r}")
    print(
        f"The default has {statistics.geometric_mean(shares):.1%} of the fastest engine's speed, as a geometric mean."
    )
    print("Largest errors:", ", ".join(f"{family} {error:.1e}" for family, error in errors.items()))


if __name__ == "__main__":
    main()
