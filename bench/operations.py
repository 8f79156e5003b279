"""Running and timing Kernite's operations on PyTorch's tensors, through the example `operations`."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from timing import Call, seconds

TYPES = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
TYPES |= {"i64": torch.int64, "i32": torch.int32, "u8": torch.uint8}
NAMES = {dtype: name for name, dtype in TYPES.items()}


@dataclass
class Result:
    engine: str
    workspace: int
    outputs: dict[str, torch.Tensor]


@dataclass
class Kernite:
    device: str
    folder: Path
    process: subprocess.Popen[str]

    @property
    def peer_device(self) -> str:
        return "cuda" if self.device.startswith("cuda") else "cpu"

    def run(self, operation: str, tensors: dict[str, torch.Tensor], **settings: object) -> Result:
        """Tensors keep their strides, and go by the names that the plan gives its inputs."""
        described = {}
        for name, tensor in tensors.items():
            span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
            memory = tensor.detach().as_strided([span], [1])
            memory.cpu().view(torch.uint8).numpy().tofile(self.folder / name)
            described[name] = {"dtype": NAMES[tensor.dtype], "sizes": tensor.shape, "strides": tensor.stride()}
        answer = json.loads(self.ask(json.dumps({"operation": operation, "tensors": described, "settings": settings})))
        outputs = {}
        for name, desc in answer["outputs"].items():
            memory = torch.frombuffer(bytearray((self.folder / name).read_bytes()), dtype=TYPES[desc["dtype"]])
            outputs[name] = memory.to(self.peer_device).as_strided(desc["sizes"], desc["strides"])
        return Result(answer["engine"], answer["workspace"], outputs)

    def seconds(self) -> float:
        """The best time of the operation that ran last."""
        return float(self.ask(""))

    def contest(self, peer: Call, turns: int = 3) -> tuple[float, float]:
        """The best times of the operation that ran last and of `peer`, which take turns."""
        ours = theirs = math.inf
        for _ in range(turns):
            ours, theirs = min(ours, self.seconds()), min(theirs, seconds(self.peer_device, peer))
        return ours, theirs

    def ask(self, line: str) -> str:
        assert self.process.stdin and self.process.stdout
        print(line, file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise SystemExit("the example has stopped")
        return answer


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("example", help="the built example, such as target/release/examples/operations")
    made.add_argument("--device", default="cpu", help="Kernite's; PyTorch takes CUDA for CUDA, and else the CPU")
    made.add_argument("--only", default="", help="only the rows whose names contain this")
    return made


@contextlib.contextmanager
def started(args: argparse.Namespace) -> Iterator[Kernite]:
    if args.device.startswith("cuda"):
        torch.cuda.set_stream(torch.cuda.Stream())
    with tempfile.TemporaryDirectory() as folder:
        command = [args.example, args.device, folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            yield Kernite(args.device, Path(folder), process)


def error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The greatest difference, as a share of the greatest value. NaN counts as infinite.

    Where terms of about 1 cancel exactly, as in the gradient of a softmax over one key, it is the difference itself.
    """
    difference = (ours.double() - theirs.double()).abs().nan_to_num(math.inf).max().item()
    return difference / max(theirs.abs().max().item() or 1, 1e-3)
