"""Each pass of each layer, as a call of the C API and as a call of PyTorch."""

from __future__ import annotations

import ctypes as C
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import abi
import layers
from abi import ConvPass, Library, Operand, scalar
from timing import Call

TYPES = {
    "f32": torch.float32,
    "tf32": torch.float32,
    "f64": torch.float64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
}


class Declined(Exception):
    """No algorithm of the wanted family fits the layer."""


@dataclass
class Choice:
    """How a convolution's algorithm is picked: by Find or by Get_v7, and perhaps within one family."""

    find: bool
    family: str | None = None


Bind = Callable[[Library, Choice], Call]


@dataclass
class Job:
    name: str
    bind: Bind  # gives one call, which writes `out`
    in_torch: Callable[[], torch.Tensor]
    out: torch.Tensor
    inputs: list[torch.Tensor]  # what must be read; drawn afresh for the check, unless a saved result depends on it
    flops: float = 0
    reference: Callable[[], torch.Tensor] | None = None  # where `in_torch` is no good for the check
    exact: Callable[[], torch.Tensor] | None = None  # the result in f64, to settle a disagreement
    algorithm: str | None = None  # the family that the last `bind` chose
    scratch: int = 0  # and the bytes of workspace that it took


def pointer(t: torch.Tensor) -> C.c_void_p:
    return C.c_void_p(t.data_ptr())


class Workload:
    """The layers in one precision and layout on one device."""

    def __init__(self, device: str, config: str, batch: int) -> None:
        self.device, self.batch = device, batch
        self.precision, self.layout = config.split("-")
        self.dtype = "f32" if self.precision == "tf32" else self.precision
        self.one, self.zero = scalar(1, self.dtype), scalar(0, self.dtype)
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = self.precision == "tf32"

    def random(self, *shape: int) -> torch.Tensor:
        t = torch.randn(shape, device=self.device, dtype=TYPES[self.precision])
        return t.movedim(1, -1).contiguous().movedim(-1, 1) if self.layout == "nhwc" and t.ndim > 3 else t

    def arg(self, lib: Library, t: torch.Tensor) -> Operand:
        return lib.tensor("f32" if t.dtype == torch.float32 else self.dtype, t.shape, t.stride()), pointer(t)

    def args(self, lib: Library, *tensors: torch.Tensor) -> list[C.c_void_p]:
        return [part for t in tensors for part in self.arg(lib, t)]

    def convolutions(self, name: str, layer: layers.Convolution) -> Iterator[Job]:
        c, size, k, window, stride, pad, dilation, groups = layer
        strides, pads, dilations = ([value] * len(size) for value in (stride, pad, dilation))
        x, w = self.random(self.batch, c, *size), self.random(k, c // groups, *[window] * len(size))
        y = self.random(self.batch, k, *((n + 2 * pad - dilation * (window - 1) - 1) // stride + 1 for n in size))
        geometry = strides, pads, dilations, False, [0] * len(size), groups
        maths = {"f32": abi.FMA_MATH, "f64": abi.FMA_MATH, "tf32": abi.DEFAULT_MATH}
        math = maths.get(self.precision, abi.TENSOR_OP_MATH)

        def job_of(kind: str, like: torch.Tensor, inputs: list[torch.Tensor]) -> Job:
            def bind(lib: Library, choice: Choice) -> Call:
                xx, ww, yy = (job.out if t is like else t for t in (x, w, y))
                desc = lib.convolution(self.dtype, pads, strides, dilations, groups, math)
                weights = lib.filter(self.dtype, w.shape, self.layout), pointer(ww)
                op = ConvPass.of(lib, kind, self.dtype, desc, self.arg(lib, xx), weights, self.arg(lib, yy))
                families = abi.FAMILIES[kind]
                best = next((r for r in op.ranked(choice.find) if choice.family in (None, families[r.algo])), None)
                if best is None:
                    raise Declined if choice.family else abi.Status("no algorithm is usable")
                algo, job.algorithm = best.algo, families[best.algo]
                lib.SetConvolutionMathType(desc, best.math)
                scratch = torch.empty(op.workspace(algo), dtype=torch.uint8, device=self.device)
                job.scratch = scratch.nbytes
                return lambda: op.run(algo, pointer(scratch), scratch.nbytes)

            def in_torch(x: torch.Tensor = x, w: torch.Tensor = w, y: torch.Tensor = y) -> torch.Tensor:
                if kind == "fwd":
                    return torch.convolution(x, w, None, *geometry)
                mask = [kind == "dgrad", kind == "wgrad", False]
                return torch.ops.aten.convolution_backward(y, x, w, None, *geometry, mask)[mask.index(True)]

            job = Job(f"{name} {kind}", bind, in_torch, torch.empty_like(like), inputs, 2 * y.numel() * w[0].numel())
            job.exact = lambda: in_torch(x.double(), w.double(), y.double())
            return job

        read = x[..., ::stride, ::stride] if window == 1 else x
        yield job_of("fwd", y, [read, w])
        yield job_of("dgrad", x, [w, y])
        yield job_of("wgrad", w, [read, y])

    def unary(self, name: str, function: str, head: Callable, x: torch.Tensor, forward: Callable) -> Iterator[Job]:
        traced = forward(x.requires_grad_())
        y, dy, out, dx = (self.random(*t.shape) for t in (traced, traced, traced, x))
        y.copy_(traced.detach())

        def binder(direction: str, sources: list[torch.Tensor], target: torch.Tensor) -> Bind:
            def bind(lib: Library, _: Choice) -> Call:
                args = lib.handle, *head(lib), self.one, *self.args(lib, *sources), self.zero, *self.arg(lib, target)
                call = getattr(lib, function + direction)
                return lambda: call(*args)

            return bind

        def backward() -> torch.Tensor:
            return torch.autograd.grad(traced, x, dy, retain_graph=True)[0]

        def plain_backward() -> torch.Tensor:
            """PyTorch 2.11's channels-last gradient of a padded average is wrong on CUDA."""
            plain = x.detach().contiguous().requires_grad_()
            return torch.autograd.grad(forward(plain), plain, dy.contiguous())[0]

        needed = [dy] if "average" in name else [dy, x]
        yield Job(f"{name} bwd", binder("Backward", [y, dy, x], dx), backward, dx, needed, reference=plain_backward)
        yield Job(f"{name} fwd", binder("Forward", [x], out), lambda: forward(x.detach()), out, [x.detach()])

    def pools(self, name: str, layer: tuple[int, list[int], int, int, int, int]) -> Iterator[Job]:
        c, size, mode, window, stride, pad = layer

        def head(lib: Library) -> list[object]:
            return [lib.pooling(mode, [window] * 2, [pad] * 2, [stride] * 2)]

        pool, x = F.avg_pool2d if mode == 1 else F.max_pool2d, self.random(self.batch, c, *size)
        return self.unary(name, "Pooling", head, x, lambda x: pool(x, window, stride, pad))

    def lrns(self, name: str, layer: tuple[int, list[int]]) -> Iterator[Job]:
        settings, x = (5, 0.5, 0.75, 2), self.random(self.batch, layer[0], *layer[1])

        def forward(x: torch.Tensor) -> torch.Tensor:
            return F.local_response_norm(x.float() if x.itemsize == 2 else x, *settings).to(x.dtype)

        return self.unary(name, "LRNCrossChannel", lambda lib: (lib.lrn(*settings), 0), x, forward)

    def batch_norms(self, name: str, layer: tuple[int, list[int]]) -> Iterator[Job]:
        c, size = layer
        x, dy, out = (self.random(self.batch, c, *size) for _ in range(3))
        wide = torch.float64 if self.dtype == "f64" else torch.float32
        scale, bias, mean, inverse, dscale, dbias = (self.random(c).to(wide) for _ in range(6))
        saved = torch.native_batch_norm(x, scale, bias, None, None, True, 0, 1e-5)[1:]
        epsilon, mode, blend = C.c_double(1e-5), 2 if self.layout == "nhwc" else 1, (self.one, self.zero)

        def forward(lib: Library, _: Choice) -> Call:
            args = *self.args(lib, x, out, scale.view(1, c, 1, 1)), pointer(bias), C.c_double(0), None, None, epsilon
            statistics = pointer(mean), pointer(inverse)
            return lambda: lib.BatchNormalizationForwardTraining(lib.handle, mode, *blend, *args, *statistics)

        def backward(lib: Library, _: Choice) -> Call:
            args = *self.args(lib, x, dy, out, scale.view(1, c, 1, 1)), pointer(dscale), pointer(dbias), epsilon
            statistics = [pointer(t) for t in saved]
            return lambda: lib.BatchNormalizationBackward(lib.handle, mode, *blend, *blend, *args, *statistics)

        leaves = [t.detach().requires_grad_() for t in (x, scale, bias)]
        traced = F.batch_norm(leaves[0], None, None, *leaves[1:], True)

        def torch_backward() -> torch.Tensor:
            return torch.autograd.grad(traced, leaves, dy, retain_graph=True)[0]

        yield Job(f"{name} bwd", backward, torch_backward, out, [dy, x])
        yield Job(f"{name} fwd", forward, lambda: F.batch_norm(x, None, None, scale, bias, True), out, [x])

    def jobs(self, table: str, only: str) -> Iterator[Job]:
        usual: list[tuple[Callable[..., Iterator[Job]], dict]] = [
            (self.convolutions, layers.CONVOLUTIONS),
            (self.pools, layers.POOLS),
            (self.lrns, layers.LRNS),
            (self.batch_norms, layers.BATCH_NORMS),
        ]
        for make, rows in usual if table == "usual" else [(self.convolutions, layers.OTHER_CONVOLUTIONS)]:
            for name, layer in rows.items():
                if any(re.search(only, f"{name} {kind}") for kind in (*abi.PASSES, "bwd")):
                    yield from (job for job in make(name, layer) if re.search(only, job.name))
