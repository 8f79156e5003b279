#!/usr/bin/env python3
"""Times a training step in PyTorch on the CPU, with `kernite.torch` off and on in turns, and compares the gradients.

    pytorch.py                                  # ResNet-50, MobileNetV2 and a 3-D U-Net, in both memory formats
    pytorch.py densenet121 --batch-size 4       # any of torchvision's classifiers

It needs the kernite package, torch and torchvision.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import time

import kernite.torch
import torch
import torch.nn.functional as F
import torchvision
from torch import nn


class UNet3d(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128)) -> None:
        super().__init__()
        pairs = list(zip(widths, widths[1:]))
        self.down = nn.ModuleList(self.block(a, b) for a, b in [(1, widths[0]), *pairs])
        self.widen = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in reversed(pairs))
        self.up = nn.ModuleList(self.block(b, a) for a, b in reversed(pairs))
        self.head = nn.Conv3d(widths[0], 3, 1)

    @staticmethod
    def block(inputs: int, outputs: int) -> nn.Module:
        layers: list[nn.Module] = []
        for channels in (inputs, outputs):
            layers += [nn.Conv3d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm3d(outputs), nn.ReLU(True)]
        return nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool3d(skips[-1], 2)))
        x = skips.pop()
        for widen, block in zip(self.widen, self.up):
            x = block(torch.cat([skips.pop(), widen(x)], 1))
        return self.head(x)


def race(name: str, channels_last: bool, batch: int, turns: int) -> float:
    torch.manual_seed(0)
    if name == "unet3d":
        model, x = UNet3d(), torch.randn(max(batch // 4, 1), 1, 48, 48, 48)
        labels, form = torch.randint(3, (len(x), *x.shape[2:])), torch.channels_last_3d
    else:
        model, x = torchvision.models.get_model(name), torch.randn(batch, 3, 224, 224)
        labels, form = torch.randint(1000, (batch,)), torch.channels_last
    if channels_last:
        model, x = model.to(memory_format=form), x.to(memory_format=form)
    models = [model, copy.deepcopy(model)]
    # At a rate of 0 the optimiser does all its work, and both sides keep the same weights.
    optimizers = [torch.optim.SGD(model.parameters(), 0.0, momentum=0.9) for model in models]
    best, outputs = [float("inf")] * 2, [x] * 2
    for _ in range(turns):
        for side, switch in enumerate([kernite.torch.disable, kernite.torch.enable]):
            with switch():
                for _ in range(2):  # The first after a switch makes its plans.
                    torch.manual_seed(1)
                    start = time.perf_counter()
                    optimizers[side].zero_grad()
                    outputs[side] = models[side](x)
                    F.cross_entropy(outputs[side], labels).backward()
                    optimizers[side].step()
                    best[side] = min(best[side], time.perf_counter() - start)
    gradients = [torch.cat([each.grad.flatten() for each in model.parameters()]) for model in models]
    errors = [((ours - theirs).norm() / theirs.norm()).item() for theirs, ours in (outputs, gradients)]
    print(
        f"{name:14} {'channels-last' if channels_last else 'contiguous':14} PyTorch {best[0] * 1e3:6.0f} ms  "
        f"Kernite {best[1] * 1e3:6.0f} ms  speed {best[0] / best[1]:.2f}  "
        f"outputs differ by {errors[0]:.0e}, gradients by {errors[1]:.0e}",
        flush=True,
    )
    return best[0] / best[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("networks", nargs="*", default=["resnet50", "mobilenet_v2", "unet3d"])
    parser.add_argument("--batch-size", type=int, default=8, help="the U-Net takes a quarter as many volumes of 48^3")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    speeds = [race(name, last, args.batch_size, args.turns) for name in args.networks for last in (False, True)]
    print(f"mean {statistics.geometric_mean(speeds):.2f}, worst {min(speeds):.2f}")


if __name__ == "__main__":
    main()
