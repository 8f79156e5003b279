"""ONNX Runtime's providers and options, in Kernite's terms."""

import enum
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ._kernite import open_device

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

CPU, CUDA, OPENCL = "CPUExecutionProvider", "CUDAExecutionProvider", "OpenCLExecutionProvider"
KINDS = {CPU: "cpu", CUDA: "cuda", OPENCL: "opencl", "TensorrtExecutionProvider": "cuda"}


class GraphOptimizationLevel(enum.IntEnum):
    """Accepted for ONNX Runtime's sake. Kernite always optimises."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Accepted for ONNX Runtime's sake. Kernite runs one operator at a time, on all threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class SessionOptions:
    """Takes any of ONNX Runtime's attributes. Only an `intra_op_num_threads` of 1 has an effect."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    log_severity_level: int = 2

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Has no effect."""


def providers_of(device: str) -> list[str]:
    first = next(provider for provider, kind in KINDS.items() if device.startswith(kind))
    return list(dict.fromkeys([first, CPU]))


def get_available_providers() -> list[str]:
    """The provider of the device that `auto` picks, and the CPU's."""
    return providers_of(open_device("auto"))


def device_for(providers: Providers, provider_options: Sequence[Mapping[str, Any]] | None) -> str:
    """The first provider that works, or else the CPU, with a warning for each that is passed over."""
    for index, provider in enumerate([providers] if isinstance(providers, str) else providers):
        listed = provider_options[index] if provider_options and index < len(provider_options) else {}
        name, options = (provider, listed) if isinstance(provider, str) else provider
        if name not in KINDS:
            warnings.warn(f"Kernite has no {name}, and takes the next provider", stacklevel=3)
            continue
        try:
            return open_device("cpu" if name == CPU else f"{KINDS[name]}:{options.get('device_id', 0)}")
        except RuntimeError as fault:
            warnings.warn(f"{name} is not available, so Kernite takes the next provider: {fault}", stacklevel=3)
    return "cpu"
