"""Runs PyTorch's convolution, pooling and batch norm on Kernite, for tensors on the CPU.

    import kernite.torch
    kernite.torch.enable()

The kernels are replaced below autograd and autocast, so all that PyTorch builds on them works as before.
"""

import threading
import warnings
from typing import Self

import torch

from . import _conv, _norm, _pool
from ._dispatch import kernel, open_mp

__all__ = ["disable", "enable", "is_enabled"]

_lock = threading.Lock()
_library: torch.library.Library | None = None


def is_enabled() -> bool:
    """Whether PyTorch's calls go to Kernite now."""
    return _library is not None


def _switch(on: bool) -> bool:
    """Returns the state before."""
    global _library
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        was_on = is_enabled()
        if on and not was_on:
            if not hasattr(torch.library, "get_kernel"):
                raise RuntimeError(f"kernite.torch needs PyTorch 2.9 or later, but this is {torch.__version__}")
            open_mp()
            library = torch.library.Library("aten", "IMPL")
            for name, prepare in (_conv.OPERATORS | _norm.OPERATORS | _pool.OPERATORS).items():
                library.impl(name, kernel(name, prepare), "CPU", with_keyset=True)
            _library = library
        elif _library is not None and not on:
            _library._destroy()
            _library = None
    return was_on


class _Switched:
    """As a context manager, it goes back to the state before the switch."""

    def __init__(self, was_on: bool) -> None:
        self._was_on = was_on

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        _switch(self._was_on)


def enable() -> _Switched:
    """Sends PyTorch's calls to Kernite, in all threads. In a `with` statement, that lasts until its end."""
    return _Switched(_switch(True))


def disable() -> _Switched:
    """Gives PyTorch its own kernels back. In a `with` statement, that lasts until its end."""
    return _Switched(_switch(False))
