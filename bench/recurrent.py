#!/usr/bin/env python3
"""Times recurrent networks and the CTC loss in Kernite and in PyTorch, or compares their results in f64.

    cargo build --release --example operations
    recurrent.py target/release/examples/operations --device cuda
    recurrent.py target/release/examples/operations --agreement

On CUDA, PyTorch takes cuDNN and both may use TF32. On the CPU all is f32. Training is the sum of all three passes, and
packs the weights in each. Inference has them packed ahead. Each timed result is also compared with PyTorch's.
"""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from operations import Kernite, error, parser, started
from timing import seconds

Tensors = dict[str, Tensor]
MOST_ERROR = {torch.float64: 1e-12, torch.float32: 5e-3, torch.float16: 3e-2}


class Shape(NamedTuple):
    cell: str
    batch: int
    steps: int
    hidden: int
    layers: int = 1
    both_ways: bool = False
    projection: int = 0
    packed: bool = False
    half: bool = False


SHAPES = {
    "inference/gru-one-sequence": Shape("gru", 1, 500, 128),
    "inference/lstm-48-both-ways": Shape("lstm", 1, 100, 48, both_ways=True),
    "inference/lstm-128": Shape("lstm", 1, 100, 128),
    "inference/lstm-256": Shape("lstm", 1, 100, 256),
    "inference/lstm-512": Shape("lstm", 1, 100, 512),
    "training/lstm-2x512": Shape("lstm", 64, 100, 512, layers=2),
    "training/lstm-both-ways-packed": Shape("lstm", 32, 200, 256, layers=3, both_ways=True, packed=True, half=True),
    "training/lstm-projected": Shape("lstm", 16, 50, 640, projection=320),
    "training/tanh": Shape("tanh", 128, 64, 1024),
}


class Case:
    """A network of PyTorch's with its inputs, and the same in Kernite's terms."""

    def __init__(self, shape: Shape, inputs: int, dtype: torch.dtype, device: str, has_states: bool) -> None:
        options: dict[str, Any] = {"num_layers": shape.layers, "bidirectional": shape.both_ways}
        options |= {"proj_size": shape.projection} if shape.projection else {}
        options |= {"nonlinearity": shape.cell} if shape.cell in ("relu", "tanh") else {}
        kind: Any = {"lstm": nn.LSTM, "gru": nn.GRU}.get(shape.cell, nn.RNN)
        self.shape, self.net = shape, kind(inputs, shape.hidden, **options).to(device, dtype)
        self.parameters = [weight for _, weight in sorted(self.net.named_parameters(), key=lambda it: "bias" in it[0])]
        self.fixed = {"weights": torch.cat([weight.detach().flatten() for weight in self.parameters])}
        x = torch.randn(shape.steps, shape.batch, inputs, dtype=dtype, device=device)
        if shape.packed:
            lengths = torch.linspace(shape.steps, 1, shape.batch).long()
            x, self.batch_sizes = pack_padded_sequence(x, lengths)[:2]
            self.fixed["lengths"] = lengths
        self.leaves = {"x": x}
        widths = {"h0": shape.projection or shape.hidden} | ({"c0": shape.hidden} if shape.cell == "lstm" else {})
        for name, width in widths.items() if has_states else []:
            self.leaves[name] = x.new_empty(shape.layers * (1 + shape.both_ways), shape.batch, width).normal_()

    def forward(self) -> Tensors:
        x, *states = self.leaves.values()
        initial = tuple(states) if len(states) == 2 else next(iter(states), None)
        y, last = self.net(PackedSequence(x, self.batch_sizes) if self.shape.packed else x, initial)
        y = (y.data if self.shape.packed else y).unflatten(-1, (1 + self.shape.both_ways, -1))
        return {"y": y} | dict(zip(["hn", "cn"][: len(states)], last if isinstance(last, tuple) else [last]))

    def both(self, gradients: Tensors) -> tuple[Tensor, ...]:
        leaves = [leaf.requires_grad_() for leaf in self.leaves.values()]
        return torch.autograd.grad(list(self.forward().values()), leaves + self.parameters, list(gradients.values()))

    def run(self, kernite: Kernite, step: str, tensors: Tensors, engine: str | None) -> tuple[Tensors, str]:
        settings = self.shape._asdict() | {"step": step, "pack": step == "inference", "engine": engine}
        result = kernite.run("rnn", self.leaves | self.fixed | tensors, **settings)
        return result.outputs, result.engine


def check(name: str, ours: Tensors, theirs: Tensors) -> float:
    errors = {key: error(ours[key], value) for key, value in theirs.items()}
    if any(not errors[key] <= MOST_ERROR[value.dtype] for key, value in theirs.items()):
        raise SystemExit(f"{name} differs from PyTorch: {errors}")
    return max(errors.values())


def train(
    kernite: Kernite, name: str, case: Case, engine: str | None, after: Callable[[str], None]
) -> tuple[float, Tensors]:
    """Calls `after` with the engine of each pass. Gives the greatest error, and the gradients that went in."""
    expected = case.forward()
    gradients = {f"d{key}": torch.randn_like(value) for key, value in expected.items()}
    slopes, count = case.both(gradients), len(case.leaves)
    expected |= {f"d{key}": slope for key, slope in zip(case.leaves, slopes)}
    expected["dweights"] = torch.cat([slope.flatten() for slope in slopes[count:]])
    outputs: Tensors = {}
    for step in ["training", "data", "weights"]:
        reserve = {key: value for key, value in outputs.items() if key == "reserve"}
        results, used = case.run(kernite, step, gradients | reserve, None if step == "weights" else engine)
        outputs |= results
        after(used)
    return check(name, outputs, expected), gradients


def race(kernite: Kernite, name: str, shape: Shape, engine: str | None) -> tuple[float, float, str]:
    """Kernite's seconds, PyTorch's, and the engines."""
    dtype = torch.float16 if shape.half and kernite.peer_device == "cuda" else torch.float32
    case = Case(shape, shape.hidden, dtype, kernite.peer_device, has_states=False)
    if name.startswith("inference"):
        with torch.inference_mode():
            outputs, used = case.run(kernite, "inference", {}, engine)
            check(name, outputs, case.forward())
            return *kernite.contest(case.forward), used
    passes: list[tuple[str, float]] = []
    _, gradients = train(kernite, name, case, engine, lambda used: passes.append((used, kernite.seconds())))
    theirs = seconds(kernite.peer_device, lambda: case.both(gradients))
    return sum(time for _, time in passes), theirs, ", ".join(f"{used} {time * 1e3:.1f} ms" for used, time in passes)


def spell(kernite: Kernite, logits: Tensor, lengths: Tensor, counts: Tensor) -> tuple[float, Callable[[], Tensors]]:
    """Compares the CTC loss and its gradient. Gives the greatest error, and PyTorch's call."""
    labels = torch.randint(1, logits.shape[2], (int(counts.sum()),), dtype=torch.int32)
    logits.requires_grad_()

    def theirs(logits: Tensor = logits) -> Tensors:
        loss = F.ctc_loss(logits.log_softmax(2), labels, lengths, counts, reduction="none", zero_infinity=True)
        return {"loss": loss, "gradient": torch.autograd.grad(loss, logits, torch.ones_like(loss))[0]}

    tensors = {"logits": logits, "lengths": lengths, "labels": labels, "label_lengths": counts}
    ours, exact = kernite.run("ctc", tensors, longest=int(counts.max())).outputs, theirs(logits.double())
    return check("ctc", ours, {key: value.to(logits.dtype) for key, value in exact.items()}), theirs


def time_all(kernite: Kernite, only: str, engine: str | None) -> None:
    speeds = defaultdict(list)
    for name in [name for name in ["ctc/400x64x40", *SHAPES] if only in name]:
        if name in SHAPES:
            ours, theirs, engines = race(kernite, name, SHAPES[name], engine)
        else:
            lengths, counts = (torch.full((64,), length, dtype=torch.int32) for length in (400, 50))
            _, peer = spell(kernite, torch.randn(400, 64, 40, device=kernite.peer_device), lengths, counts)
            (ours, theirs), engines = kernite.contest(peer), ""
        print(f"{name:32} {ours * 1e3:9.3f} ms  speed {theirs / ours:5.2f}  {engines}", flush=True)
        speeds[name.split("/")[0]].append(theirs / ours)
    for family, each in speeds.items():
        print(f"{family}: speed {statistics.geometric_mean(each):.2f}, worst {min(each):.2f}")


def compare_all(kernite: Kernite, engine: str | None) -> None:
    """Odd sizes and lengths, with every state and every gradient."""
    cells, device = [("relu", 0), ("tanh", 0), ("gru", 0), ("lstm", 0), ("lstm", 11)], kernite.peer_device
    errors = []
    for (cell, projection), both_ways, packed in itertools.product(cells, [False, True], [False, True]):
        shape = Shape(cell, 7, 13, 37, 3, both_ways, projection, packed)
        case = Case(shape, 19, torch.float64, device, has_states=True)
        errors.append(train(kernite, str(shape), case, engine, lambda _: None)[0])
    print(f"{len(errors)} networks agree with PyTorch, forward and backward, to {max(errors):.1e} of the largest value")
    logits = torch.randn(5, 67, 23, dtype=torch.float64, device=device).transpose(0, 1)
    worst, _ = spell(kernite, logits, torch.tensor([67, 31, 1, 9, 45]), torch.tensor([29, 0, 1, 13, 7]))
    print(f"CTC agrees to {worst:.1e}")


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--engine", help="force this engine for the steps")
    arguments.add_argument("--agreement", action="store_true", help="compare results in f64, and time nothing")
    args = arguments.parse_args()
    torch.manual_seed(0)
    with started(args) as kernite:
        compare_all(kernite, args.engine) if args.agreement else time_all(kernite, args.only, args.engine)


if __name__ == "__main__":
    main()
