"""A ctypes client of cuDNN 9's classic C API. It drives NVIDIA's library and ours alike."""

from __future__ import annotations

import ctypes as C
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

DTYPES = {"f32": 0, "f64": 1, "f16": 2, "bf16": 9}
FORMATS = {"nchw": 0, "nhwc": 1}
DEFAULT_MATH, TENSOR_OP_MATH, FMA_MATH = 0, 1, 3
PASSES = {"fwd": "Forward", "dgrad": "BackwardData", "wgrad": "BackwardFilter"}
PLAIN, FFT, FFT_TILED, WINOGRAD, NONFUSED = "implicit-gemm", "fft", "fft-tiled", "winograd", "winograd-nonfused"
FAMILIES = {  # by algorithm number
    "fwd": [PLAIN, PLAIN, PLAIN, PLAIN, FFT, FFT_TILED, WINOGRAD, NONFUSED],
    "dgrad": [PLAIN, PLAIN, FFT, FFT_TILED, WINOGRAD, NONFUSED],
    "wgrad": [PLAIN, PLAIN, FFT, PLAIN, WINOGRAD, NONFUSED, FFT_TILED],
}

Operand = tuple[C.c_void_p, C.c_void_p]  # a descriptor and a pointer
Ints = Sequence[int]


class Status(Exception):
    """A call returned something other than CUDNN_STATUS_SUCCESS."""


class Perf(C.Structure):
    _fields_ = [
        ("algo", C.c_int),
        ("status", C.c_int),
        ("time", C.c_float),
        ("memory", C.c_size_t),
        ("determinism", C.c_int),
        ("math", C.c_int),
        ("reserved", C.c_int * 3),
    ]


def ints(values: Ints) -> C.Array[C.c_int]:
    return (C.c_int * len(values))(*values)


def scalar(value: float, dtype: str) -> object:
    """alpha and beta are doubles for double tensors and floats for all others."""
    return C.byref((C.c_double if dtype == "f64" else C.c_float)(value))


class Library:
    """`lib.PoolingForward(...)` calls `cudnnPoolingForward` and raises `Status` on failure."""

    def __init__(self, path: str, device: str) -> None:
        os.environ["KERNITE_DEVICE"] = device
        self.dll = C.CDLL(path)
        self.handle = C.c_void_p()
        self.Create(C.byref(self.handle))

    def __getattr__(self, name: str) -> Callable[..., None]:
        function = getattr(self.dll, "cudnn" + name)

        def checked(*args: object) -> None:
            if code := function(*args):
                self.dll.cudnnGetLastErrorString(reason := C.create_string_buffer(1024), C.c_size_t(1024))
                raise Status(f"cudnn{name} returned {code}: {reason.value.decode(errors='replace')}")

        return checked

    def new(self, kind: str) -> C.c_void_p:
        descriptor = C.c_void_p()
        getattr(self, f"Create{kind}Descriptor")(C.byref(descriptor))
        return descriptor

    def tensor(self, dtype: str, shape: Ints, strides: Ints) -> C.c_void_p:
        d = self.new("Tensor")
        self.SetTensorNdDescriptor(d, DTYPES[dtype], len(shape), ints(shape), ints(strides))
        return d

    def filter(self, dtype: str, shape: Ints, layout: str) -> C.c_void_p:
        d = self.new("Filter")
        self.SetFilterNdDescriptor(d, DTYPES[dtype], FORMATS[layout], len(shape), ints(shape))
        return d

    def convolution(self, dtype: str, pad: Ints, stride: Ints, dilation: Ints, groups: int, math: int) -> C.c_void_p:
        d = self.new("Convolution")
        compute = DTYPES["f64" if dtype == "f64" else "f32"]
        self.SetConvolutionNdDescriptor(d, len(pad), ints(pad), ints(stride), ints(dilation), 1, compute)
        self.SetConvolutionGroupCount(d, groups)
        self.SetConvolutionMathType(d, math)
        return d

    def pooling(self, mode: int, window: Ints, pad: Ints, stride: Ints) -> C.c_void_p:
        d = self.new("Pooling")
        self.SetPoolingNdDescriptor(d, mode, 1, len(window), ints(window), ints(pad), ints(stride))
        return d

    def lrn(self, size: int, alpha: float, beta: float, k: float) -> C.c_void_p:
        d = self.new("LRN")
        self.SetLRNDescriptor(d, size, C.c_double(alpha), C.c_double(beta), C.c_double(k))
        return d


@dataclass
class ConvPass:
    """One pass of a convolution. `a`, `b` and `out` are in cuDNN's order."""

    lib: Library
    kind: str
    dtype: str
    conv: C.c_void_p
    a: Operand
    b: Operand
    out: Operand

    @classmethod
    def of(cls, lib: Library, kind: str, dtype: str, conv: C.c_void_p, x: Operand, w: Operand, y: Operand) -> ConvPass:
        return cls(lib, kind, dtype, conv, *{"fwd": (x, w, y), "dgrad": (w, y, x), "wgrad": (x, y, w)}[kind])

    def _call(self, pattern: str, *args: object) -> None:
        function = getattr(self.lib, pattern.format(PASSES[self.kind]))
        function(self.lib.handle, self.a[0], self.b[0], self.conv, self.out[0], *args)

    def ranked(self, measure: bool) -> list[Perf]:
        """The usable algorithms, best first: timed by Find, or guessed by Get_v7."""
        results, count = (Perf * 16)(), C.c_int()
        pattern = "FindConvolution{}Algorithm" if measure else "GetConvolution{}Algorithm_v7"
        self._call(pattern, 16, C.byref(count), results)
        return [r for r in results[: count.value] if r.status == 0]

    def workspace(self, algo: int) -> int:
        size = C.c_size_t()
        self._call("GetConvolution{}WorkspaceSize", algo, C.byref(size))
        return size.value

    def run(self, algo: int, workspace: C.c_void_p, size: int) -> None:
        getattr(self.lib, "Convolution" + PASSES[self.kind])(
            self.lib.handle, scalar(1, self.dtype), *self.a, *self.b, self.conv, algo,
            workspace, C.c_size_t(size), scalar(0, self.dtype), *self.out,
        )  # fmt: skip
