# mypy: allow-untyped-defs
"""NVIDIA's frontend, as its wheel has it compiled, over NumPy's memory or a card's copy of it.

FRONTEND names the folder of an unpacked wheel. Only its compiled module is loaded, which is the C++ frontend itself.
"""

import contextlib
import ctypes
import importlib.machinery
import importlib.util
import os
import sys
import unittest
from pathlib import Path
from typing import Any

import numpy as np

_path = str(next(Path(os.environ["FRONTEND"], "cudnn").glob("_compiled_module*.so")))
_loader = importlib.machinery.ExtensionFileLoader("_compiled_module", _path)
fe: Any = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("_compiled_module", _loader, origin=_path))
_loader.exec_module(fe)
# The module looks its own types up under this name.
sys.modules["cudnn"] = fe
fe._set_dlhandle_cudnn(ctypes.CDLL("libcudnn.so.9")._handle)

IS_CUDA = os.environ["KERNITE_DEVICE"].startswith("cuda")
# On CUDA the runtime is the real one, which does capture.
IS_CAPTURING = ctypes.c_int() if IS_CUDA else ctypes.c_int.in_dll(ctypes.CDLL("libcudart.so.13"), "is_capturing")
HANDLE = fe.create_handle()
VERSION = fe.backend_version()
IS_RECENT = hasattr(fe, "backend_graph")
HALF, BFLOAT16, FLOAT, DOUBLE = fe.data_type.HALF, fe.data_type.BFLOAT16, fe.data_type.FLOAT, fe.data_type.DOUBLE
INT32, INT64 = fe.data_type.INT32, fe.data_type.INT64
STORED = {HALF: "f2", BFLOAT16: "u2", FLOAT: "f4", DOUBLE: "f8", INT32: "i4", INT64: "i8"}
ROUNDING = {HALF: 2.0**-11, BFLOAT16: 2.0**-8, FLOAT: 2.0**-24, DOUBLE: 2.0**-53}
RANDOM = np.random.default_rng(0)


def driver(name, *words):
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*map(ctypes.c_uint64, words)) == 0, name


def made_by(name, word):
    """What a function of the driver stores through its first argument."""
    result = ctypes.c_uint64()
    driver(name, ctypes.addressof(result), word)
    return result.value


@contextlib.contextmanager
def on_device(array):
    """The address of a gapless array, or on CUDA that of a copy in an allocation of its exact size."""
    if not IS_CUDA:
        yield array.ctypes.data
        return
    driver("cuCtxSetCurrent", made_by("cuDevicePrimaryCtxRetain", 0))
    copy = made_by("cuMemAlloc_v2", array.nbytes)
    driver("cuMemcpyHtoDAsync_v2", copy, array.ctypes.data, array.nbytes, 0)
    yield copy
    driver("cuMemcpyDtoHAsync_v2", array.ctypes.data, copy, array.nbytes, 0)
    driver("cuStreamSynchronize", 0)
    driver("cuMemFree_v2", copy)


def draw(*sizes):
    """Multiples of 1/8, which every type holds exactly."""
    return RANDOM.integers(-12, 13, sizes) / 8


class Memory:
    """A tensor whose axes lie in `order`, outermost first."""

    def __init__(self, values, dtype, order=None):
        values = np.asarray(values)
        if dtype == BFLOAT16:
            values = (values.astype("f4").view("u4") + 0x8000) >> 16
        order = order or range(values.ndim)
        self.dtype = dtype
        self.array = np.ascontiguousarray(values.transpose(order), STORED[dtype]).transpose(np.argsort(order))
        self.sizes = list(values.shape)
        self.strides = [stride // self.array.itemsize for stride in self.array.strides]

    @classmethod
    def blank(cls, sizes, dtype, order=None):
        return cls(np.full(sizes, np.nan), dtype, order)

    def values(self):
        return ((self.array.astype("u4") << 16).view("f4") if self.dtype == BFLOAT16 else self.array).astype("f8")


class Graph:
    """The frontend's graph, and the memory of its tensors. Other methods are the frontend's."""

    def __init__(self, dtype):
        wide = DOUBLE if dtype == DOUBLE else FLOAT
        self.types = {"io_data_type": dtype, "intermediate_data_type": wide, "compute_data_type": wide}
        self.graph, self.memory, self.by_value = self.fresh(), {}, set()

    def fresh(self):
        return (fe.backend_graph if IS_RECENT else fe.pygraph)(**self.types, handle=HANDLE)

    def __getattr__(self, name):
        return getattr(self.graph, name)

    def input(self, memory, by_value=False):
        if by_value:
            self.by_value.add(len(self.memory))
        return self.place(self.graph._make_tensor(memory.sizes, memory.strides, is_pass_by_value=by_value), memory)

    def number(self, value, dtype=FLOAT, rank=4):
        return self.input(Memory(np.full([1] * rank, value), dtype), by_value=True)

    def output(self, tensor, memory):
        self.place(tensor.set_output(True).set_dim(memory.sizes).set_stride(memory.strides), memory)
        return memory

    def place(self, tensor, memory):
        # Clients use the id 0 too.
        tensor.set_uid(len(self.memory))._set_data_type(memory.dtype)
        self.memory[len(self.memory)] = memory
        if offsets := getattr(memory, "offsets", None):
            tensor.set_ragged_offset(self.input(offsets))
            if memory.multiplier != 1:
                tensor.set_ragged_offset_multiplier(memory.multiplier)
        return tensor

    def build(self):
        self.graph.validate()
        self.graph.build_operation_graph()
        self.graph.create_execution_plans([fe.heur_mode.A])
        self.graph.check_support()
        self.graph.build_plans()

    def run(self, stored=False):
        """With `stored`, runs a copy that was serialised and loaded, as XLA does."""
        self.build()
        graph = self.graph
        if stored:
            graph = self.fresh()
            # The warm-up gives all tensors one buffer, where outputs would overwrite the tables.
            IS_CAPTURING.value = any(memory.dtype == INT32 for memory in self.memory.values())
            graph.deserialize(HANDLE, self.graph.serialize())
            IS_CAPTURING.value = False
            assert graph.get_workspace_size() == self.graph.get_workspace_size()
        workspace = np.full(graph.get_workspace_size() + 64, 0xFF, "u1")
        with contextlib.ExitStack() as copies:
            pointers = {
                uid: memory.array.ctypes.data if uid in self.by_value else copies.enter_context(on_device(memory.array))
                for uid, memory in self.memory.items()
            }
            graph._execute(pointers, copies.enter_context(on_device(workspace)), HANDLE)
        assert (workspace[-64:] == 0xFF).all(), "it wrote past its workspace"


class Case(unittest.TestCase):
    def assert_near(self, got, right, dtype, roundings=4):
        """Within a few roundings of the largest value, or of f32 sums."""
        bound = roundings * max(ROUNDING[dtype], 1e-13 if dtype == DOUBLE else 1e-6)
        np.testing.assert_allclose(got, right, rtol=0, atol=bound * np.abs(right[np.isfinite(right)]).max(initial=0))

    def assert_refused(self, graph, words):
        with self.assertRaises(fe.cudnnGraphNotSupportedError) as caught:
            graph.build()
        self.assertIn(words, str(caught.exception) + fe.get_last_error_string())
