#!/usr/bin/env python3
"""Times a convolution's first call: with an empty kernel cache, in a second process, and at another batch size.

    start.py target/release/libcudnn.so

It needs a CUDA card, and no Python package. The times leave out `cudnnCreate`, which waits for the driver to start.
"""

from __future__ import annotations

import argparse
import ctypes as C
import math
import multiprocessing
import os
import re
import tempfile
import time
from pathlib import Path

import abi
from layers import CONVOLUTIONS, Convolution


def channels_last(shape: list[int]) -> list[int]:
    return [math.prod(shape[1:]), 1, *(shape[1] * math.prod(shape[axis + 1 :]) for axis in range(2, len(shape)))]


def first_call(lib: abi.Library, layer: Convolution, kind: str, batch: int) -> float:
    """The seconds from ranking the algorithms until the result is ready, in f16 NHWC."""
    driver, owned = C.CDLL("libcuda.so.1"), []

    def memory(size: int) -> C.c_void_p:
        owned.append(pointer := C.c_void_p())
        if driver.cuMemAlloc_v2(C.byref(pointer), C.c_size_t(max(size, 1))):
            raise MemoryError(f"the card has no room for {size} bytes")
        return pointer

    c, size, k, window, stride, pad, dilation, groups = layer
    shapes = [batch, c, *size], [batch, k, *((n + 2 * pad - dilation * (window - 1) - 1) // stride + 1 for n in size)]
    x, y = ((lib.tensor("f16", shape, channels_last(shape)), memory(2 * math.prod(shape))) for shape in shapes)
    filters = [k, c // groups, *[window] * len(size)]
    w = lib.filter("f16", filters, "nhwc"), memory(2 * math.prod(filters))
    pads, strides, dilations = ([value] * len(size) for value in (pad, stride, dilation))
    conv = lib.convolution("f16", pads, strides, dilations, groups, abi.TENSOR_OP_MATH)
    op = abi.ConvPass.of(lib, kind, "f16", conv, x, w, y)

    start = time.perf_counter()
    algo = op.ranked(False)[0].algo
    op.run(algo, memory(op.workspace(algo)), op.workspace(algo))
    driver.cuCtxSynchronize()
    seconds = time.perf_counter() - start
    for pointer in owned:
        driver.cuMemFree_v2(pointer)
    return seconds


def process(library: str, only: str, batches: list[int]) -> list[tuple[list[float], int]]:
    """For each batch size, every first call's time, and the kernels in the cache afterwards."""
    driver, context, results = C.CDLL("libcuda.so.1"), C.c_void_p(), []
    if driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(C.byref(context), 0) or driver.cuCtxSetCurrent(context):
        raise RuntimeError("CUDA did not start")
    lib = abi.Library(library, "cuda")
    passes = [(layer, kind) for name, layer in CONVOLUTIONS.items() for kind in abi.PASSES if re.search(only, name)]
    for batch in batches:
        times = [first_call(lib, layer, kind, batch) for layer, kind in passes]
        results.append((times, sum(path.is_file() for path in Path(os.environ["KERNITE_CACHE_DIR"]).rglob("*"))))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", type=Path)
    parser.add_argument("--only", default="", help="a regular expression over names such as 'dense/3x3-64'")
    args = parser.parse_args()
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC would find its work in the driver's own cache
    with tempfile.TemporaryDirectory() as os.environ["KERNITE_CACHE_DIR"]:
        for title, batches in [("empty cache", [128]), ("second process", [128, 120])]:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                results = pool.apply(process, (str(args.library.resolve()), args.only, batches))
            for batch, (times, kernels) in zip(batches, results):
                spread = f"first {times[0] * 1e3:.1f} ms, median {sorted(times)[len(times) // 2] * 1e3:.1f}"
                print(f"{title}, batch {batch}: {spread}, slowest {max(times) * 1e3:.1f}; {kernels} kernels cached")


if __name__ == "__main__":
    main()
