"""Timing calls on the CPU and on CUDA."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

Call = Callable[[], object]
CALLS_PER_GRAPH = 4


def stolen_ticks() -> int:
    """How long a hypervisor has kept this machine waiting."""
    stat = Path("/proc/stat")
    return int(stat.read_text().split(maxsplit=9)[8]) if stat.exists() else 0


def capture(call: Call) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for _ in range(CALLS_PER_GRAPH):
            call()
    finally:
        graph.capture_end()
    return graph


def seconds(device: str, call: Call) -> float:
    """On the CPU, where noise only adds time, the fastest call; on CUDA, the median replay of a graph."""
    call()
    if device == "cpu":
        samples: list[float] = []
        deadline = time.perf_counter() + 0.05  # outlasts the spinning of the other side's threads
        while len(samples) < 3 or time.perf_counter() < deadline:
            start = time.perf_counter()
            call()
            samples.append(time.perf_counter() - start)
        return min(samples)
    graph, events = capture(call), [torch.cuda.Event(enable_timing=True) for _ in range(7)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) / CALLS_PER_GRAPH / 1e3


def contest(device: str, *calls: Call) -> list[float]:
    """Each call's best time. On the CPU they alternate until a hypervisor has left each alone three times."""
    best, quiet = [math.inf] * len(calls), [0] * len(calls)
    for _ in range(25 if device == "cpu" else 1):
        for i, call in enumerate(calls):
            before = stolen_ticks()
            best[i] = min(best[i], seconds(device, call))
            quiet[i] += stolen_ticks() == before
        if min(quiet) >= 3:
            break
    return best
