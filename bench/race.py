#!/usr/bin/env python3
"""Times Kernite's libcudnn.so beside the fastest peer, in one run, and checks each result. It needs PyTorch.

The peer on the CPU is PyTorch (oneDNN). On CUDA it is the faster of NVIDIA's cuDNN through its classic API and of
PyTorch with autotuning (cuDNN's graph API, or PyTorch's own kernel). Kernite runs the algorithm that its Get_v7 ranks
first, or with --find the one that its Find measures as fastest.

`speed` is the peer's time over ours. `limit` is the roofline time over ours, from a large product and a copy measured
in this run; Winograd, FFT and data that fits the cache can pass 100%.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes as C
import math
import os
import re
import shlex
import sys
from pathlib import Path

os.environ.setdefault("KMP_BLOCKTIME", "2")  # idle OpenMP threads would spin for 200 ms on our cores

import torch
import torch.nn.functional as F

import abi
import results
from abi import Library, Status
from jobs import TYPES, Choice, Declined, Job, Workload
from results import Row
from timing import capture, contest, seconds

TOLERANCE = {"f32": 2e-4, "tf32": 5e-3, "f64": 1e-10, "f16": 5e-3, "bf16": 3e-2}


def ceilings(work: Workload) -> tuple[float, float]:
    """Operations and bytes a second."""
    side = 8192 if work.device == "cuda" else 1536
    square, source = work.random(side, side), work.random(side * side * 8)
    target = source.clone()
    product, copy = contest(work.device, lambda: square @ square, lambda: torch.neg(source, out=target))
    flops = 2 * side**3 / product
    if work.device == "cpu":  # MKL's product is slow on AMD processors; oneDNN's best layer is not
        shapes = (8, 128, 32, 32), (128, 128, 3, 3)
        x, w = (work.random(*shape).contiguous(memory_format=torch.channels_last) for shape in shapes)
        flops = max(flops, 2 * 8 * 30 * 30 * w.numel() / contest("cpu", lambda: F.conv2d(x, w))[0])
    return flops, 2 * source.nbytes / copy


def distance(got: torch.Tensor, right: torch.Tensor) -> float:
    return float((got.double() - right.double()).norm() / right.double().norm())


def race(work: Workload, job: Job, ours: Library, vendor: Library | None, choice: Choice) -> tuple[float, float, float]:
    """Our time, our time without Find, and the peer's. Our result is checked on inputs drawn after the timing."""
    guess = [job.bind(ours, Choice(False, choice.family))] if choice.find and job.flops else []
    call, algorithm = job.bind(ours, choice), job.algorithm
    mine, peer, *guessed = contest(work.device, call, job.in_torch, *guess)
    if vendor:
        with contextlib.suppress(Status):
            peer = min(peer, seconds(work.device, job.bind(vendor, Choice(find=True))))
        call = capture(call).replay  # only what reached the handle's stream was timed, so only that is checked
        torch.cuda.synchronize()
    for tensor in job.inputs if job.flops else job.inputs[:1]:
        tensor.normal_()
    job.out.fill_(math.nan)
    job.algorithm = algorithm
    call()
    theirs = (job.reference or job.in_torch)()
    error = distance(job.out, theirs)
    if job.exact and not error < TOLERANCE[work.precision]:  # some of cuDNN's algorithms are the less accurate side
        right = job.exact()
        error = distance(job.out, right)
        print(f"  {job.name:42} beside f64, our error is {error:.2g} and the peer's {distance(theirs, right):.2g}")
    if not error < TOLERANCE[work.precision]:
        raise ArithmeticError(f"relative error {error:.2g}")
    return mine, guessed[0] if guessed else mine, peer


def connect(path: str, device: str) -> Library:
    lib = Library(path, device)
    if device == "cuda":
        lib.SetStream(lib.handle, C.c_void_p(torch.cuda.current_stream().cuda_stream))
    return lib


def prepare_peers(device: str) -> tuple[str, Library | None]:
    """The machine in words, and NVIDIA's library on CUDA."""
    if device == "cuda":
        torch.backends.cudnn.benchmark = True
        torch.cuda.set_stream(torch.cuda.Stream())
        machine = f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"
        return machine, connect("libcudnn.so.9", "cuda")  # the copy that PyTorch has loaded
    for option, value in ((-1, 2**31 - 1), (-4, 0)):  # glibc keeps freed pages: PyTorch allocates each result
        C.CDLL(None).mallopt(option, value)
    return f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads", None


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", type=Path, help="such as target/release/libcudnn.so")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--configs", default="f32-nhwc,f32-nchw", help="f32|tf32|f64|f16|bf16, a dash, nchw|nhwc")
    parser.add_argument("--layers", default="usual", choices=["usual", "other"], help="which table of layers.py")
    parser.add_argument("--only", default="", help="a regular expression over names such as 'dense/3x3-64 wgrad'")
    parser.add_argument("--batch", type=int, help="8 on the CPU and 128 on CUDA unless given")
    parser.add_argument("--find", action="store_true", help="have Kernite measure its algorithms")
    families = sorted(set(abi.FAMILIES["fwd"]))
    parser.add_argument("--algorithm", choices=families, help="force this family, and time only what it takes")
    parser.add_argument("--json", type=Path, help="write the rows here, for report.py")
    args = parser.parse_args()
    if not args.library.is_file():
        parser.error(f"{args.library} is missing; build it with `cargo build --release -p kernite-cudnn`")
    for config in args.configs.split(","):
        if config not in {f"{precision}-{layout}" for precision in TYPES for layout in abi.FORMATS}:
            parser.error(f"unknown config {config!r}; expected one like f32-nhwc")
    try:
        re.compile(args.only)
    except re.error as fault:
        parser.error(f"--only is no regular expression: {fault}")
    return args


def main() -> int:
    args = arguments()
    machine, vendor = prepare_peers(args.device)
    print(machine := f"{machine}, PyTorch {torch.__version__}")
    ours, rows, failed = connect(str(args.library.resolve()), args.device), [], []
    for config in args.configs.split(","):
        work = Workload(args.device, config, args.batch or (128 if vendor else 8))
        flops_per_s, bytes_per_s = ceilings(work)
        print(f"{config}: {flops_per_s / 1e9:,.0f} GFLOP/s, {bytes_per_s / 1e9:,.0f} GB/s")
        for job in (job for job in work.jobs(args.layers, args.only) if job.flops or not args.algorithm):
            try:
                mine, guessed, peer = race(work, job, ours, vendor, Choice(args.find, args.algorithm))
            except Declined:
                continue
            except (Status, ArithmeticError) as fault:
                print(f"  {job.name:42} FAILED: {fault}", flush=True)
                failed.append(f"{config} {job.name}")
                continue
            floor = max(job.flops / flops_per_s, sum(t.nbytes for t in [job.out, *job.inputs]) / bytes_per_s)
            rows.append(row := Row(config, job.name, job.algorithm, mine, guessed, peer, floor))
            times = f"{mine * 1e6:9.1f} us  peer {peer * 1e6:9.1f} us"
            ratios = f"speed {row.speed:5.2f}  limit {row.limit:4.0%}"
            print(f"  {job.name:42} {times}  {ratios}  {job.algorithm or ''}".rstrip(), flush=True)
    for mean in results.summarise(rows):
        figures = f"speed {mean.speed:.2f} worst {mean.worst:.2f} limit {mean.limit:.0%}"
        print(f"{mean.config} {mean.family}: {figures}" + f", without --find {mean.default_speed:.2f}" * args.find)
    print(f"{len(rows)} timed, {len(failed)} failed")
    if args.json:
        results.save(args.json, machine, shlex.join(sys.argv), rows, failed)
    return int(bool(failed) or not rows)


if __name__ == "__main__":
    raise SystemExit(main())
