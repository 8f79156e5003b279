#!/usr/bin/env python3
"""Builds and steps Field networks of several sizes, and gives each step's memory traffic beside that of a plain copy.

    field.py target/release/kernite --device cuda

The traffic is the state that a step of silent cells must read and write once. The copy needs torch.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

# Read: an emission, a phase, v and e. Written: v, e and an emission.
BYTES_PER_CELL = 4 + 1 + 8 + 12
# Its source. Weights are left out, since only cells that hear something read and write theirs.
BYTES_PER_SYNAPSE = 4


def simulate(binary: str, device: str, cells: int, steps: int) -> tuple[dict[str, float], int]:
    """The run's summary, and the host's peak memory in bytes."""
    with tempfile.TemporaryDirectory() as folder:
        options = f"simulate --model field --device {device} --cells {cells} --steps {steps} --out".split()
        child = subprocess.Popen([binary, *options, folder], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit(f"{binary} failed at {cells} cells")
        return json.loads(Path(folder, "summary.json").read_bytes()), usage.ru_maxrss * 1024


def copy_rate(device: str) -> float:
    """Bytes read and written in a second."""
    # Imported after the runs, since a child's peak memory starts from its parent's.
    import torch

    import timing

    source = torch.ones(1 << 26, device=device)
    target = source.clone()
    with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
        return 2 * source.nbytes / timing.contest(device, lambda: target.copy_(source))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", help="such as target/release/kernite")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--cells", type=int, nargs="+", default=[250_000, 1_000_000, 4_000_000])
    parser.add_argument("--steps", type=int, default=1024)
    args = parser.parse_args()
    runs = [simulate(args.binary, args.device, cells, args.steps) for cells in args.cells]
    limit = copy_rate(args.device)
    for run, memory in runs:
        step = run["device_seconds"] / run["steps"]
        rate = (run["cells"] * BYTES_PER_CELL + run["synapses"] * BYTES_PER_SYNAPSE) / step
        print(
            f"{run['cells']:,} cells, {run['synapses']:,} synapses: built in {run['build_seconds']:.2f} s, "
            f"peak {memory / 1e6:.0f} MB, step {step * 1e6:.1f} us, "
            f"{rate / 1e9:.1f} GB/s or {rate / limit:.0%} of a copy's {limit / 1e9:.1f}"
        )


if __name__ == "__main__":
    main()
