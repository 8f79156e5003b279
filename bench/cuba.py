#!/usr/bin/env python3
"""Times one simulated second of the CUBA network in Kernite and in Brian2's C++ standalone mode, on the CPU.

Both record every spike. Building and compiling are left out, and each side's time is its best of several runs that
alternate. Brian2 gets the better of one thread and all of them. It needs a C++ compiler and
`pip install brian2 'numpy<2.4'`, since Brian2 2.9 does not import with a later NumPy.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import brian2 as b2

EQUATIONS = """
dv/dt = (ge + gi - (v + 49 * mV)) / (20 * ms) : volt (unless refractory)
dge/dt = -ge / (5 * ms) : volt
dgi/dt = -gi / (10 * ms) : volt
"""


def build_brian(cells: int, threads: int, folder: Path) -> float:
    """Compiles the network in `folder`, runs it once, and gives its mean rate."""
    b2.set_device("cpp_standalone", build_on_run=False)
    b2.device.reinit()
    b2.device.activate(build_on_run=False)
    b2.prefs.devices.cpp_standalone.openmp_threads = threads
    group = b2.NeuronGroup(
        cells, EQUATIONS, threshold="v > -50 * mV", reset="v = -60 * mV", refractory=5 * b2.ms, method="exact"
    )
    group.v = "(-60 + 10 * rand()) * mV"
    parts = [(group[: cells * 4 // 5], "ge += 1.62 * mV"), (group[cells * 4 // 5 :], "gi -= 9 * mV")]
    synapses = [b2.Synapses(sources, group, on_pre=effect) for sources, effect in parts]
    for part in synapses:
        part.connect(p=80 / cells)
    monitor = b2.SpikeMonitor(group)
    b2.Network(group, *synapses, monitor).run(1 * b2.second)
    b2.device.build(directory=str(folder), with_output=False)
    return monitor.num_spikes / cells


def run_brian(folder: Path) -> float:
    """The seconds in its loop over steps, by its own clock."""
    subprocess.run(["./main"], cwd=folder, check=True, capture_output=True)
    return float((folder / "results/last_run_info.txt").read_text().split()[0])


def run_kernite(binary: Path, cells: int, folder: Path) -> dict[str, float]:
    options = f"simulate --model cuba --device cpu --cells {cells} --overwrite --out".split()
    subprocess.run([str(binary), *options, str(folder)], check=True, capture_output=True)
    return json.loads((folder / "summary.json").read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="such as target/release/kernite")
    parser.add_argument("--cells", type=int, nargs="+", default=[4000, 40_000])
    args = parser.parse_args()
    for cells in args.cells:
        with tempfile.TemporaryDirectory() as scratch:
            folders = {threads: Path(scratch, f"brian-{threads}") for threads in (0, os.cpu_count() or 1)}
            rates = [build_brian(cells, threads, folder) for threads, folder in folders.items()]
            ours, theirs = [], []
            for _ in range(3):
                theirs += [run_brian(folder) for folder in folders.values()]
                ours.append(run_kernite(args.binary, cells, Path(scratch, "kernite")))
        mine, peer = min(run["run_seconds"] for run in ours), min(theirs)
        print(
            f"{cells} cells: Kernite {mine:.4f} s at {ours[0]['mean_rate_hz']:.2f} Hz, "
            f"Brian2 {b2.__version__} {peer:.4f} s at {rates[0]:.2f} Hz, speed {peer / mine:.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
