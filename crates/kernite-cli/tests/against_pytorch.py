#!/usr/bin/env python3
"""Holds the kernite command to PyTorch and timm, which `cargo test` cannot count on.

    against_pytorch.py target/release/kernite [--device cuda] [CHECK...]

Every check needs torch, timm, safetensors and onnxruntime. `photographs` also needs scikit-image and the Hugging Face
hub. `sizes`, which takes two whole models of each of timm's families, runs only if it is named. It and `families`
need the example `step_in_f64` of kernite-nn, built beside the command.
"""

import argparse
import json
import struct
import subprocess
import tempfile
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

EVERY_LAYER = Path(__file__).parents[2] / "kernite-nn/tests/every-layer.toml"
EVERY_JOIN = EVERY_LAYER.with_name("every-join.toml")
PHOTOGRAPHS = ["astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg", "camera.png"]
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9),
    "adam": lambda weights: torch.optim.Adam(weights),
    "adamw": lambda weights: torch.optim.AdamW(weights),
    "amsgrad": lambda weights: torch.optim.Adam(weights, amsgrad=True),
    "adadelta": lambda weights: torch.optim.Adadelta(weights),
}


TINY_VIT = {"embed_dim": 24, "depth": 2, "num_heads": 3}
SMALL_MODELS: list[tuple[str, dict]] = [
    ("resnext50d_32x4d", {"layers": [1, 2, 1, 1], "channels": [16, 16, 32, 32], "cardinality": 4, "base_width": 16}),
    ("mobilenetv2_035", {}),
    ("tf_mobilenetv3_small_075", {}),
    ("efficientnet_b0", {}),
    ("convnext_tiny", {"depths": [1, 1, 2, 1], "dims": [8, 16, 24, 32]}),
    ("deit3_small_patch16_224", TINY_VIT),
    ("deit_tiny_distilled_patch16_224", TINY_VIT),
]
WHOLE_MODELS = [
    *["resnet18d", "resnext50_32x4d", "mobilenetv2_100", "mobilenetv2_120d"],
    *["mobilenetv3_small_100", "mobilenetv3_large_100", "efficientnet_b2", "tf_efficientnetv2_b0", "efficientnet_b0"],
    "mobilenetv3_large_150d",
    *["convnext_atto", "convnext_tiny", "vit_tiny_patch16_224", "deit_small_distilled_patch16_224"],
]


def kernite(*words: object) -> str:
    command = [arguments.kernite, *map(str, words), *["--device", arguments.device] * (words[0] != "export")]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def predict(model: object, *pictures: Path) -> list[dict]:
    return [
        json.loads(line) for line in kernite("predict", "--model", model, "--json", "--raw", *pictures).splitlines()
    ]


def expect(name: str, error: float, limit: float) -> None:
    print(f"{'ok' if error <= limit else 'FAILED':6} {name}: {error:.2g}, limit {limit:g}", flush=True)
    if not error <= limit:
        failures.append(name)


def normalised(pixels: torch.Tensor, mean: list[float], std: list[float]) -> torch.Tensor:
    """Channels-last bytes as a model's input, in f64, from statistics that are rounded to f32 as the trainer's are."""
    center, spread = (torch.tensor([255 * value for value in values]) for values in (mean, std))
    return ((pixels.double() - center) / spread.square().double().sqrt()).permute(0, 3, 1, 2)


def noise(count: int, side: int) -> torch.Tensor:
    return torch.randint(256, (count, side, side, 3), dtype=torch.uint8)


def made_up(folder: Path, count: int, side: int, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Writes colour noise as IDX files."""
    pixels, labels = noise(count, side), torch.arange(count) % classes
    for part in ["train", "t10k"]:
        for name, array in [("images-idx3", pixels), ("labels-idx1", labels.to(torch.uint8))]:
            header = struct.pack(f">4B{array.dim()}I", 0, 0, 8, array.dim(), *array.shape)
            (folder / f"{part}-{name}-ubyte").write_bytes(header + array.numpy().tobytes())
    return pixels, labels


def timm_folder(folder: Path, model: nn.Module, architecture: str, side: int, **model_args: object) -> None:
    pictures = {"input_size": [3, side, side], "interpolation": "bicubic", "crop_pct": 1.0, "mean": MEAN, "std": STD}
    config = {"architecture": architecture, "num_classes": model.num_classes, "pretrained_cfg": pictures}
    (folder / "config.json").write_text(json.dumps(config | {"model_args": model_args}))
    save_file(model.state_dict(), folder / "model.safetensors")


def compare_logits(
    name: str, folder: Path, model: nn.Module, architecture: str, pixels: torch.Tensor, **model_args: object
) -> None:
    timm_folder(folder, model, architecture, pixels.shape[1], **model_args)
    Image.fromarray(pixels[0].numpy()).save(folder / "noise.png")
    found = torch.tensor(predict(folder, folder / "noise.png")[0]["output"])
    expected = model.double().eval()(normalised(pixels, MEAN, STD))[0]
    expect(f"{name} logits (up to {expected.abs().max():.1f})", (found - expected).abs().max().item(), 1e-3)


def compare_export(name: str, folder: Path, run: Path, model: nn.Module, x: torch.Tensor) -> None:
    import onnxruntime  # after torch, which may need a later libstdc++ than it would load

    kernite("export", "--model", run, "--out", folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    found = torch.tensor(session.run(None, {"input": x.float().numpy()})[0])
    expect(f"{name} in ONNX Runtime", (found - model.double().eval()(x)).abs().max().item(), 1e-3)


def seeded(architecture: str, x: torch.Tensor, **model_args: object) -> nn.Module:
    """A model in which every array matters, since timm starts some at 0 or nearly so."""
    is_transformer = architecture.startswith(("vit", "deit"))
    model = timm.create_model(architecture, **model_args, **({"img_size": x.shape[-1]} if is_transformer else {}))
    with torch.no_grad():
        for key, array in model.named_parameters():
            if array.dim() == 1:
                array.uniform_(*((-0.3, 0.3) if key.endswith("bias") else (0.2, 1.0)))
            elif array.dim() == 2 or key.endswith("_token"):
                array.normal_(0, array.shape[-1] ** -0.5)
        for norm in (layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)):
            norm.momentum = 1.0
        # Running statistics that do not fit the pictures would make a deep model's logits explode.
        model(x.float())
    return model


def compare_gradients(name: str, folder: Path, model: nn.Module, batch: tuple) -> None:
    """They are read off one step of SGD. Each array's error is relative to its norm, or to a hundredth of the whole.

    In f32 a few values fall on the other side of a ReLU's corner, which costs PyTorch itself about 1% beside f64. So
    a model with corners takes its step in f64.
    """
    rate, start = 2**-5, {key: array.detach().double().clone() for key, array in model.named_parameters()}
    F.cross_entropy(model.double().train()(batch[0]), batch[1]).backward()
    expected = {key: model.get_parameter(key).grad for key in start}
    floor = torch.cat([gradient.flatten() for gradient in expected.values()]).norm() / 100
    if any(isinstance(layer, (nn.ReLU, nn.ReLU6)) for layer in model.modules()):
        example = Path(arguments.kernite).with_name("examples") / "step_in_f64"
        subprocess.run([example, folder, folder, str(rate), folder / "run", arguments.device], check=True)
    else:
        run = ["--data", folder, "--out", folder / "run", "--overwrite", "--epochs", 1, "--optimizer", "sgd"]
        kernite("train", *run, "--rate", rate, "--model", folder)
    moved = load_file(folder / "run/model.safetensors")
    errors = (((start[k] - moved[k]) / rate - expected[k]).norm() / max(expected[k].norm(), floor) for k in start)
    expect(f"{name} gradients", max(errors).item(), 2e-3)


def compare_family(architecture: str, folder: Path, side: int, **model_args: object) -> None:
    pixels, labels = made_up(folder, 4, side, 4)
    x = normalised(pixels, MEAN, STD)
    model = seeded(architecture, x, num_classes=4, **model_args)
    compare_logits(architecture, folder, model, architecture, pixels[:1], **model_args)
    compare_export(architecture, folder, folder, model, x)
    compare_gradients(architecture, folder, model, (x, labels))
    again, stored = timm.create_model(f"local-dir:{folder}/run", pretrained=True), folder / "run/model.safetensors"
    differing = sum(not torch.equal(again.state_dict()[key], array) for key, array in load_file(stored).items())
    expect(f"{architecture} arrays that differ once timm has loaded the run", differing, 0)
    if architecture.startswith(("resne", "mobilenetv2")) and "act_layer" not in model_args:
        print("       and with SiLU:")
        compare_family(architecture, folder, side, **model_args, act_layer="silu")


def compare_steps(
    name: str,
    folder: Path,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: tuple,
    steps: int,
    *options: object,
) -> None:
    """Each epoch is one batch, so the order of the examples does not matter."""
    save_file(model.state_dict(), folder / "start.safetensors")
    run = ["--data", folder, "--weights", folder / "start.safetensors", "--out", folder / "run", "--overwrite"]
    kernite("train", *run, "--epochs", steps, "--rate", optimizer.defaults["lr"], *options)
    model.double()
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
    expected = {key: value.clone() for key, value in model.state_dict().items()}
    found = load_file(folder / "run/model.safetensors")
    assert found.keys() == expected.keys()
    model.load_state_dict(found)
    expect(
        f"{name}, weights after {steps} steps", max((found[k] - expected[k]).abs().max().item() for k in found), 1e-4
    )


def logits(folder: Path) -> None:
    small = {"layers": [1, 2, 2, 2], "channels": [16, 32, 32, 48]}
    models: list[tuple[str, dict]] = [
        ("resnet18", {}),
        ("resnet50", {}),
        ("resnet18", small | {"output_stride": 8, "act_layer": "silu", "global_pool": "max"}),
        ("resnet50", small | {"output_stride": 16, "act_layer": "leaky_relu", "cardinality": 4, "base_width": 24}),
    ]
    for architecture, model_args in models:
        model = seeded(architecture, torch.randn(4, 3, 224, 224), **model_args)
        compare_logits(f"seeded {architecture} {model_args}", folder, model, architecture, noise(1, 224), **model_args)


def families(folder: Path) -> None:
    for architecture, model_args in SMALL_MODELS:
        compare_family(architecture, folder, 64, **model_args)


def sizes(folder: Path) -> None:
    for architecture in WHOLE_MODELS:
        compare_family(architecture, folder, 64)


def photographs(folder: Path) -> None:
    import skimage

    paths = [Path(skimage.data_dir) / name for name in PHOTOGRAPHS]
    for architecture in ["resnet18", "resnet50"]:
        name = f"timm/{architecture}.a1_in1k"
        ours = predict(name, *paths)
        model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        theirs = model(torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])).argmax(1)
        labels = ", ".join(line["top"][0]["label"] for line in ours)
        differing = sum(line["top"][0]["index"] != best for line, best in zip(ours, theirs.tolist()))
        expect(f"{name} top classes that differ ({labels})", differing, 0)
        compare_logits(name, folder, model, architecture, noise(1, 224))


def optimizers(folder: Path) -> None:
    pixels, labels = made_up(folder, 16, 8, 4)
    (folder / "net.toml").write_text("""layers = [
        { type = "conv", channels = 8, kernel = 3, bias = false }, { type = "batch-norm" }, { type = "relu" },
        { type = "max-pool", kernel = 2 }, { type = "flatten" }, { type = "linear" }]""")
    for name, make in OPTIMIZERS.items():
        features = [nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
        model = nn.Sequential(*features, nn.Flatten(), nn.Linear(72, 4))
        batch, options = (normalised(pixels, [0], [1]), labels), ["--model", folder / "net.toml", "--optimizer", name]
        compare_steps(name, folder, model, make(model.parameters()), batch, 10, *options)


class Residual(nn.Module):
    def __init__(self, body: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*body), nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x) + self.shortcut(x)


class Pool(nn.Module):
    """Pools at its first call and unpools at its second."""

    indices = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.indices is None:
            x, self.indices = F.max_pool2d(x, 2, return_indices=True)
            return x
        x, self.indices = F.max_unpool2d(x, self.indices, 2), None
        return x


def layers(folder: Path) -> None:
    pixels, labels = made_up(folder, 8, 12, 4)
    pool, dilated = Pool(), nn.Conv2d(8, 8, (3, 1), padding=(2, 0), dilation=2, groups=2, bias=False)
    model = nn.Sequential(
        *[nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8, momentum=0.2), nn.ReLU()],
        *[nn.LocalResponseNorm(3, 0.5, 0.75, 2.0), pool],
        *[Residual([dilated, nn.BatchNorm2d(8), nn.GELU()], [nn.LeakyReLU(0.1)]), pool, nn.AvgPool2d(3, 2, 1)],
        *[nn.ConvTranspose2d(8, 4, 3, 2, 1, 1), nn.Mish(), nn.Conv2d(4, 6, 4, 4), nn.ELU()],
        *[nn.Upsample(scale_factor=2), nn.Flatten(), nn.Linear(216, 48), nn.SiLU(), nn.Dropout(0.0)],
        nn.Unflatten(1, (8, 2, 3)),
        Residual([nn.Tanh(), nn.AdaptiveMaxPool2d(1)], [nn.Softmax(1), nn.AdaptiveAvgPool2d(1)]),
        *[nn.Hardtanh(0, 0.9), nn.Sigmoid(), nn.Flatten()],
    )
    model.add_module("head", nn.Linear(8, 4))
    slower = {name: name.startswith("10.") for name, _ in model.named_parameters()}
    groups = [{"params": [model.get_parameter(name) for name in slower if slower[name] == s]} for s in (False, True)]
    optimizer = torch.optim.SGD([groups[0], groups[1] | {"lr": 0.25}], 0.5, momentum=0.9)
    batch = normalised(pixels, [0.4, 0.5, 0.6], [0.25]), labels
    compare_steps("every layer", folder, model, optimizer, batch, 10, "--model", EVERY_LAYER, "--optimizer", "sgd")
    compare_export("every layer", folder, folder / "run", model, batch[0])


class EveryJoin(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.norm, self.down = nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3, 2)
        self.gate = nn.ModuleDict({"1": nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())})
        self.patches, self.before = nn.Conv2d(16, 12, 4, 4), nn.LayerNorm(12)
        self.token, self.places = nn.Parameter(torch.randn(1, 1, 12)), nn.Parameter(torch.randn(1, 10, 12))
        self.attention, self.gamma = timm.layers.Attention(12, 3, qkv_bias=True), nn.Parameter(torch.randn(12))
        self.mix, self.head = nn.Linear(12, 5), nn.Linear(15, 4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        stem = self.stem(x)
        x = self.down(F.pad(F.hardswish(self.norm(stem)), [0, 1, 0, 1]))
        x = F.interpolate(x * self.gate["1"](x), scale_factor=(3, 1), mode="bilinear")
        x = self.patches(torch.cat([F.interpolate(x, (12, 12), mode="bilinear"), stem], 1)).flatten(2).mT
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1) + self.places
        x = x + self.attention(self.before(x)) * self.gamma
        return self.head(self.mix(x)[:, :3].mT.flatten(1))


def joins(folder: Path) -> None:
    model, (pixels, labels) = EveryJoin(), made_up(folder, 8, 12, 4)
    batch, optimizer = (normalised(pixels, [0], [1]), labels), torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    compare_steps("every join", folder, model, optimizer, batch, 10, "--model", EVERY_JOIN, "--optimizer", "sgd")
    compare_export("every join", folder, folder / "run", model, batch[0])


def resnet_steps(folder: Path) -> None:
    pixels, labels = made_up(folder, 8, 64, 4)
    model = timm.create_model("resnet18", num_classes=4, zero_init_last=False)
    timm_folder(folder, model, "resnet18", 64)
    batch, optimizer = (normalised(pixels, MEAN, STD), labels), torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    compare_steps("resnet18", folder, model, optimizer, batch, 2, "--model", folder, "--optimizer", "sgd")


if __name__ == "__main__":
    every = [logits, optimizers, layers, joins, resnet_steps, families, photographs, sizes]
    checks = {check.__name__: check for check in every}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernite")
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"{', '.join(checks)}; by default all but the last")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_intermixed_args()
    failures: list[str] = []
    for check in arguments.checks or list(checks)[:-1]:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            checks[check](Path(scratch))
    raise SystemExit(bool(failures))
