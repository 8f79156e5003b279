#!/usr/bin/env python3
"""Times every layer on the CPU at a batch and at ten times that, and gives the convolutions' scratch memory.

    scaling.py target/release/libcudnn.so

Small batches are timed ten at a turn, each on tensors of its own, so that both sides find as little in the cache.
"""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

from abi import Library
from jobs import Choice, Job, Workload
from timing import contest

FACTOR = 10


def growth(lib: Library, large: Job, small: list[Job]) -> float:
    """The large job's time over one small one's."""
    call, *calls = (job.bind(lib, Choice(find=False)) for job in (large, *small))
    together, apart = contest("cpu", call, lambda: [each() for each in calls])
    return FACTOR * together / apart


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", type=Path, help="such as target/release/libcudnn.so")
    parser.add_argument("--configs", nargs="+", default=["f32-nhwc", "f32-nchw"])
    parser.add_argument("--only", default="", help="a regular expression over names such as 'dense/3x3-64 wgrad'")
    parser.add_argument("--batch", type=int, default=8)
    args = parser.parse_args()
    lib = Library(str(args.library), "cpu")
    for config in args.configs:
        ratios, most = [], 0
        batches = [FACTOR * args.batch, *[args.batch] * FACTOR]
        for large, *small in zip(*(Workload("cpu", config, n).jobs("usual", args.only) for n in batches), strict=True):
            ratios.append(growth(lib, large, small))
            scratch = max(large.scratch, small[0].scratch)
            most = max(most, scratch)
            print(f"  {large.name:42} {ratios[-1]:5.1f} times as long  {scratch / 1e6:5.1f} MB", flush=True)
        mean = statistics.geometric_mean(ratios)
        print(f"{config}: {mean:.1f} times as long, at worst {max(ratios):.1f}; at most {most / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
