"""A session with ONNX Runtime's interface."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _kernite
from ._kernite import Tensor
from ._options import Providers, device_for, providers_of

ONNX_NAMES = {"float32": "float", "float64": "double"}
# No device tensor has these types, so from the host they go by way of NumPy.
HOST_ONLY = {"int8", "int16", "uint16", "uint32"}
DLPACK_CUDA = 2


@dataclasses.dataclass(frozen=True)
class NodeArg:
    """An input or an output. An axis is a size, a name, or None; a value of unknown rank has no axes."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclasses.dataclass(frozen=True)
class ModelMetadata:
    """A model's notes on itself."""

    producer_name: str
    graph_name: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def node_arg(name: str, element: str | None, axes: list[tuple[int | None, str]] | None) -> NodeArg:
    shape = [(label or None) if size is None else size for size, label in axes or []]
    return NodeArg(name, f"tensor({ONNX_NAMES.get(element, element)})" if element else "", shape)


@functools.cache
def name_of(dtype: np.dtype[Any]) -> str:
    """NumPy takes microseconds to work it out."""
    return dtype.name


@functools.cache
def dtype_of(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        try:
            import ml_dtypes  # noqa: F401
        except ImportError as fault:
            raise TypeError("NumPy needs the package ml_dtypes for bfloat16; `run_on_device` does not") from fault
    return np.dtype(name)


class InferenceSession:
    """An ONNX model, from a path or from its bytes, on one device. Threads may share it.

    `device` is auto, cpu, cuda[:N] or opencl[:N], and `precision` is f32, tf32, f16 or bf16. ONNX Runtime's
    `sess_options` and `providers` are taken by name or in those two places, and providers decide an `auto` device.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | bytearray | memoryview,
        device: str | object = "auto",
        precision: str | Providers | None = "f32",
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        sess_options: object = None,
        providers: Providers | None = None,
    ) -> None:
        if not isinstance(device, str):
            is_options = device is None or hasattr(device, "intra_op_num_threads")
            device, sess_options = ("auto", sess_options or device) if is_options else (str(device), sess_options)
        if not isinstance(precision, str):
            precision, providers = "f32", providers or precision
        if providers and device == "auto":
            device = device_for(providers, provider_options)
        model = bytes(path_or_bytes) if isinstance(path_or_bytes, bytearray | memoryview) else path_or_bytes
        is_serial = getattr(sess_options, "intra_op_num_threads", 0) == 1
        self._session = _kernite.Session(model, device, precision, is_serial)
        self._types = {name: element for name, element, _ in self._session.inputs()}
        self._positions = {name: position for position, (name, _, _) in enumerate(self._session.outputs())}

    @property
    def device(self) -> str:
        """Where it runs, such as `cuda:0`."""
        return self._session.device()

    def get_inputs(self) -> list[NodeArg]:
        return [node_arg(*declared) for declared in self._session.inputs()]

    def get_outputs(self) -> list[NodeArg]:
        return [node_arg(*declared) for declared in self._session.outputs()]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(*self._session.metadata())

    def get_providers(self) -> list[str]:
        return providers_of(self.device)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[NDArray[Any]]:
        """The named outputs, or all of them, as NumPy arrays. An input is an array, a list or a DLPack tensor."""
        # Before Python 3.12, no annotation says that an object is a buffer.
        outputs: list[Any] = self._run(output_names, input_feed, False)
        return [np.ndarray(y.shape, dtype_of(y.dtype), y) for y in outputs]

    def run_on_device(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Tensor]:
        """As `run`, with DLPack tensors that stay on a CUDA device. They are complete, so any stream may use them."""
        return self._run(output_names, input_feed, True)

    def _run(self, names: Sequence[str] | None, feeds: Mapping[str, Any], stay: bool) -> list[Tensor]:
        if names and (isinstance(names, str) or not all(name in self._positions for name in names)):
            raise ValueError(f"the outputs asked for are {names!r}; expected a list from {list(self._positions)}")
        host, foreign = [], []
        for name, value in feeds.items():
            if not isinstance(value, np.ndarray):
                if not hasattr(value, "__dlpack__"):
                    value = self._converted(name, value)
                elif value.__dlpack_device__()[0] == DLPACK_CUDA:
                    # The producer has that stream wait for the work that is on its own.
                    foreign.append((name, value.__dlpack__(stream=self._session.stream())))
                    continue
                elif self._types.get(name) in HOST_ONLY:
                    value = np.from_dlpack(value)
                else:
                    foreign.append((name, value.__dlpack__()))
                    continue
            if not (value.flags.c_contiguous and value.dtype.isnative):
                value = value.astype(value.dtype.newbyteorder("="), order="C")
            host.append((name, name_of(value.dtype), value.shape, value))
        outputs = self._session.run(host, foreign, stay)
        return [outputs[self._positions[name]] for name in names] if names else outputs

    def _converted(self, name: str, value: object) -> NDArray[Any]:
        """Lists and Python's numbers take the input's type, unless that would cut off fractions."""
        array, element = np.asarray(value), self._types.get(name)
        is_plain = isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic)
        if element and is_plain and (array.dtype.kind in "biu" or array.size == 0 or "float" in element):
            return np.asarray(value, dtype_of(element)) if array.dtype.kind in "biuf" else array
        return array
