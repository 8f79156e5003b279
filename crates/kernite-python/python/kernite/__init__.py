"""Fast ONNX models on any device, with ONNX Runtime's interface. `kernite.torch` speeds up PyTorch on the CPU."""

from ._kernite import Tensor, __version__
from ._options import ExecutionMode, GraphOptimizationLevel, SessionOptions, get_available_providers
from ._session import InferenceSession, ModelMetadata, NodeArg

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "SessionOptions",
    "Tensor",
    "__version__",
    "get_available_providers",
]
