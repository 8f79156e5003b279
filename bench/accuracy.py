#!/usr/bin/env python3
"""Trains on real pictures with `kernite train`, and by the same recipe in PyTorch, and compares the last scores.

    accuracy.py target/release/kernite clothes --model timm/resnet18.a1_in1k     # fine-tuning with the defaults
    accuracy.py target/release/kernite rare --model timm/resnet18.a1_in1k --balance
    accuracy.py target/release/kernite brain --model unet --epochs 20 --batch-size 8

clothes  The sample of Fashion-MNIST as picture files, with 100 of each class to train on. The score is the accuracy.
rare     Its first five classes, with 300 of each but 12 of one, which the seed picks. The score is that one's recall.
brain    Coronal slices of one MRI scan, with the AAL atlas drawn on it, as seven regions. The score is the mean IoU.

It needs torch, torchvision and timm, and for brain Debian's package mricron-data.
"""

from __future__ import annotations

import argparse
import gzip
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchvision import transforms
from torchvision.datasets import ImageFolder

from networks import UNet

SAMPLE = Path(__file__).parents[1] / "crates/kernite-nn/data"
# The atlas's first label in the frontal, limbic, occipital, parietal, central and temporal regions, and the cerebellum.
REGIONS = [1, 29, 43, 57, 71, 79, 91]
SCAN_SIZES, NIFTI_HEADER = (181, 217, 181), 352
UNET_SIDE = 128
LEAST_AREA, RATIOS = 0.5, (3 / 4, 4 / 3)


def unpacked(path: Path, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)


def save(pixels: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_clothes(folder: Path, counts: list[int]) -> None:
    for part, name in [("train", "train"), ("val", "t10k")]:
        pictures = unpacked(SAMPLE / f"{name}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = unpacked(SAMPLE / f"{name}-labels-idx1-ubyte.gz", 8)
        for label, count in enumerate(counts):
            for number, picture in enumerate(pictures[labels == label][: count if part == "train" else None]):
                save(picture, folder / f"{part}/{label}/{number}.png")


def write_brain(folder: Path, templates: Path) -> None:
    """Slices are held out eight in a row, since neighbours are much alike."""
    scan, atlas = (unpacked(templates / f"{name}.nii.gz", NIFTI_HEADER).reshape(SCAN_SIZES) for name in ["ch2", "aal"])
    regions = np.digitize(atlas, REGIONS).astype(np.uint8)
    for index in np.flatnonzero(regions.any((0, 2))):
        part = "val" if index // 8 % 5 == 2 else "train"
        save(scan[::-1, index], folder / f"{part}/images/{index}.png")
        save(regions[::-1, index], folder / f"{part}/masks/{index}.png")


class Slices(torch.utils.data.Dataset):
    def __init__(self, folder: Path) -> None:
        self.paths, self.augments = sorted((folder / "images").iterdir()), folder.name == "train"

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        path = self.paths[index]
        picture, mask = Image.open(path).convert("RGB"), Image.open(path.parents[1] / "masks" / path.name)
        box, flips = None, self.augments and bool(torch.rand(()) < 0.5)
        if self.augments:
            top, left, height, width = transforms.RandomResizedCrop.get_params(picture, (LEAST_AREA, 1), RATIOS)
            box = (left, top, left + width, top + height)
        x = transforms.functional.to_tensor(picture.resize((UNET_SIDE,) * 2, Image.Resampling.BILINEAR, box))
        y = torch.tensor(np.array(mask.resize((UNET_SIDE,) * 2, Image.Resampling.NEAREST, box))).long()
        return (x.flip(-1), y.flip(-1)) if flips else (x, y)


def classifier(args: argparse.Namespace, data: Path) -> tuple[nn.Module, list[dict], ImageFolder, ImageFolder]:
    """The model, its groups of parameters, and the two parts of the data."""
    source = "local-dir" if Path(args.model).is_dir() else "hf-hub"
    model = timm.create_model(f"{source}:{args.model}", pretrained=True)
    config = timm.data.resolve_model_data_config(model)
    if args.image_size:
        config["input_size"] = (3, args.image_size, args.image_size)
    side, interpolation = config["input_size"][1], transforms.InterpolationMode(config["interpolation"])
    augment = [transforms.RandomResizedCrop(side, (LEAST_AREA, 1), RATIOS, interpolation)]
    augment += [transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    train = ImageFolder(
        data / "train", transforms.Compose([*augment, transforms.Normalize(config["mean"], config["std"])])
    )
    model.reset_classifier(len(train.classes))
    head = list(model.get_classifier().parameters())
    body = [weight for weight in model.parameters() if all(weight is not own for own in head)]
    groups = [{"params": body, "lr": 5e-4}, {"params": head, "lr": 5e-3}]
    return model, groups, train, ImageFolder(data / "val", timm.data.create_transform(**config))


def in_pytorch(args: argparse.Namespace, data: Path, seed: int) -> tuple[Tensor, Tensor]:
    """The right classes and the predicted ones."""
    torch.manual_seed(seed)
    torch.backends.cudnn.allow_tf32 = False
    if args.task == "brain":
        model, train, test = UNet(len(REGIONS) + 1), Slices(data / "train"), Slices(data / "val")
        groups = [{"params": model.parameters(), "lr": 1e-3}]
    else:
        model, groups, train, test = classifier(args, data)
    sampler = None  # The usual remedy, without Kernite's margins.
    if args.balance:
        sampler = WeightedRandomSampler([1 / train.targets.count(label) for label in train.targets], len(train))
    model.to(args.device)
    optimizer = torch.optim.Adam(groups, fused=True)
    for _ in range(args.epochs):
        for x, y in DataLoader(train, args.batch_size, shuffle=sampler is None, sampler=sampler):
            optimizer.zero_grad()
            F.cross_entropy(model(x.to(args.device)), y.to(args.device)).backward()
            optimizer.step()
    with torch.no_grad():
        pairs = [(y, model.eval()(x.to(args.device)).argmax(1).cpu()) for x, y in DataLoader(test, args.batch_size)]
    return torch.cat([right for right, _ in pairs]), torch.cat([found for _, found in pairs])


def pytorch_score(args: argparse.Namespace, data: Path, seed: int) -> float:
    right, found = in_pytorch(args, data, seed)
    if args.task == "brain":
        sets = [(right == label, found == label) for label in torch.cat([right, found]).unique()]
        return statistics.mean(float((a & b).sum() / (a | b).sum()) for a, b in sets)
    hits = right == found
    return float((hits[right == seed % 5] if args.task == "rare" else hits).double().mean())


def kernite_score(args: argparse.Namespace, data: Path, seed: int) -> float:
    run, common = data.with_name("run"), [f"--data={data}", f"--device={args.device}"]
    options = [f"--epochs={args.epochs}", f"--batch-size={args.batch_size}", *["--balance"] * args.balance]
    options += [f"--image-size={args.image_size}"] if args.image_size else []
    subprocess.check_output(
        [args.kernite, "train", f"--model={args.model}", f"--seed={seed}", f"--out={run}", *common, *options]
    )
    scores = json.loads(subprocess.check_output([args.kernite, "eval", f"--model={run}", "--json", *common]))
    if args.task == "rare":
        return scores["classes"][seed % 5]["recall"]
    return scores["mean_iou" if args.task == "brain" else "accuracy"]


SIDES = {"Kernite": kernite_score, "PyTorch": pytorch_score}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernite")
    parser.add_argument("task", choices=["clothes", "rare", "brain"])
    parser.add_argument("--model", required=True)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--image-size", type=int, help="by default, the model's own")
    parser.add_argument("--balance", action="store_true")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--templates", type=Path, default=Path("/usr/share/mricron/templates"))
    args = parser.parse_args()
    if (args.task == "brain") != (args.model == "unet") or (args.task == "brain" and (args.balance or args.image_size)):
        parser.error("brain is for unet, without --balance or --image-size, and the others are for timm's models")

    scores: dict[str, list[float]] = {name: [] for name in args.sides}
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(scratch) / "data"
            if args.task == "brain":
                write_brain(data, args.templates)
            else:
                uneven = [12 if label == seed % 5 else 300 for label in range(5)]
                write_clothes(data, uneven if args.task == "rare" else [100] * 10)
            for name in scores:
                scores[name].append(SIDES[name](args, data, seed))
                print(f"{args.task}, seed {seed}, {name}: {scores[name][-1]:.1%}", flush=True)
    for name, each in scores.items():
        print(f"{name}: a mean of {statistics.mean(each):.1%}, from {min(each):.1%} to {max(each):.1%}")


if __name__ == "__main__":
    main()
