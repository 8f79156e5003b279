#!/usr/bin/env python3
"""Times whole networks in Kernite and in its peers, in turns, on made-up data that stays on the device.

    networks.py target/release/kernite cnn                                   # training, beside PyTorch
    networks.py target/release/kernite usual --batch-size 16                 # six networks, and the mean
    networks.py target/release/kernite resnet50 --device cuda --precision bf16
    networks.py target/release/kernite resnet50 --predict --batch-size 1     # beside ONNX Runtime, on the CPU

A model is cnn, unet or one of timm's names. It needs torch, with timm for its models, and onnx and onnxruntime
for --predict.
"""

from __future__ import annotations

import argparse
import ctypes
import io
import json
import platform
import statistics
import subprocess
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

Step = Callable[[], object]
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
USUAL = ["resnet50", "mobilenetv3_large_100", "efficientnet_b0", "convnext_tiny", "vit_small_patch16_224", "unet"]


def convolutions(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in [inputs, outputs]:
        layers += [nn.Conv2d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """Kernite's `unet`."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(convolutions, [3, 32, 64, 128], [32, 64, 128, 256]))
        self.middle = convolutions(256, 256)
        self.up = nn.ModuleList(map(convolutions, [512, 256, 128, 64], [128, 64, 32, 32]))
        self.head = nn.Conv2d(32, classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2, ceil_mode=True)
        x = self.middle(x)
        for block, skip in zip(self.up, reversed(skips)):
            x = block(torch.cat([skip, F.interpolate(x, skip.shape[2:], mode="bilinear")], 1))
        return self.head(x)


def network(name: str) -> tuple[nn.Module, tuple[int, int, int], int]:
    """The model, the shape of its input and its classes."""
    if name == "unet":
        return UNet(2), (3, 128, 128), 2
    if name != "cnn":
        import timm

        model = timm.create_model(name)
        return model, model.pretrained_cfg["input_size"], model.num_classes
    layers: list[nn.Module] = []
    for inputs, outputs in [(1, 32), (32, 64)]:
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(True), nn.Linear(128, 10)]
    return nn.Sequential(*layers), (1, 28, 28), 10


def training_steps(model: nn.Module, x: torch.Tensor, classes: int, precision: str) -> dict[str, Step]:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "f32"
    model, x = model.to(x.device, memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    labels = torch.randint(classes, (len(x), *x.shape[2:]) if isinstance(model, UNet) else (len(x),), device=x.device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True, capturable=x.is_cuda)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=precision == "bf16", cache_enabled=False):
            loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()

    if not x.is_cuda:
        return {"PyTorch": step}
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return {"PyTorch's CUDA graph": graph.replay, "PyTorch": step}


def prediction_steps(model: nn.Module, x: torch.Tensor) -> dict[str, Step]:
    import onnxruntime

    exported = io.BytesIO()
    torch.onnx.export(model.eval(), (x,), exported, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session, inputs = onnxruntime.InferenceSession(exported.getvalue(), options), {"x": x.numpy()}
    return {"ONNX Runtime": lambda: session.run(None, inputs)}


def milliseconds(step: Step, seconds: float, is_cuda: bool) -> float:
    """The median over bursts of steps, as `kernite time` takes it."""
    times: list[float] = []
    began, burst = time.perf_counter(), 10 if is_cuda else 1
    while len(times) < 3 or time.perf_counter() - began < seconds:
        start = time.perf_counter()
        for _ in range(burst):
            step()
        if is_cuda:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / burst)
    return 1e3 * statistics.median(times)


def race(model_name: str, args: argparse.Namespace) -> float:
    """Prints each time, and gives Kernite's speed beside the fastest peer."""
    model, shape, classes = network(model_name)
    x = torch.rand(args.batch_size, *shape, device=args.device)
    peers = prediction_steps(model, x) if args.predict else training_steps(model, x, classes, args.precision)
    command = [
        args.kernite,
        "time",
        f"--model={model_name}",
        f"--input={','.join(map(str, shape))}",
        f"--classes={classes}",
    ]
    shared = ["device", "precision", "batch_size", "seconds"]
    command += [f"--{name.replace('_', '-')}={getattr(args, name)}" for name in shared] + ["--predict"] * args.predict

    times: dict[str, list[float]] = {name: [] for name in ["Kernite", *peers]}
    for _ in range(args.rounds):
        times["Kernite"].append(json.loads(subprocess.check_output(command))["ms_per_batch"])
        for name, step in peers.items():
            times[name].append(milliseconds(step, args.seconds, x.is_cuda))
    ours = statistics.median(times["Kernite"])
    for name, rounds in times.items():
        median = statistics.median(rounds)
        ratio = "" if name == "Kernite" else f"  Kernite is {median / ours:.2f} times as fast"
        print(
            f"{model_name:24}{name:21}{median:9.3f} ms {1e3 * args.batch_size / median:11,.0f} images/s{ratio}",
            flush=True,
        )
    return min(statistics.median(times[name]) for name in peers) / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernite")
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--precision", default="f32", choices=["f32", "tf32", "bf16"])
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--predict", action="store_true")
    parser.add_argument("--seconds", type=int, default=2, help="for each side in each round")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.predict and (args.device, args.precision) != ("cpu", "f32"):
        parser.error("--predict compares f32 on the CPU")
    if platform.libc_ver()[0] == "glibc":
        # PyTorch is much faster on the CPU when freed pages stay in the process.
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)

    speeds = [race(name, args) for name in (USUAL if args.models == ["usual"] else args.models)]
    if len(speeds) > 1:
        print(f"The geometric mean is {statistics.geometric_mean(speeds):.2f}, and the least {min(speeds):.2f}")


if __name__ == "__main__":
    main()
