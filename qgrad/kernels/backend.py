"""Chooses between the native and the portable kernels."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from qgrad.errors import SettingError, check_choice
from qgrad.kernels import portable

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_native: ModuleType | None = None


def _load(name: str) -> ModuleType | None:
    check_choice("QGRAD_BACKEND", name, ("auto", "native", "portable"))
    if name == "portable":
        return None
    try:
        from qgrad.kernels import native
    except ImportError as error:
        problem = f"qgrad's native kernels did not load ({error})"
        if name == "native":
            raise SettingError(f"QGRAD_BACKEND=native, but {problem}.") from error
        warnings.warn(
            f"{problem}, so it runs on the slower portable ones, with the same results. Reinstall with a "
            "C++ compiler at hand, or set QGRAD_BACKEND=portable to silence this.",
            stacklevel=1,
        )
        return None
    return native


def backend(device: torch.device | str | None = None) -> str:
    """Which kernels take plain tensors on `device`, by default the CPU: "native" or "portable"."""
    return "native" if _native is not None and torch.device(device or "cpu").type == "cpu" else "portable"


@contextmanager
def using(name: str) -> Iterator[None]:
    """Switch the back end for a while, to compare the two."""
    global _native
    before, _native = _native, _load(name)
    try:
        yield
    finally:
        _native = before


def pick(x: Tensor, in_float64: bool = False) -> ModuleType:
    """The kernels for `x`. Native ones write through raw pointers, which no tracer or transform sees."""
    if (
        is_dynamo_compiling()
        or _native is None
        or type(x) not in _PLAIN_TENSORS
        or not x.is_cpu
        or x.dtype is torch.float64
        or in_float64
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or _are_functorch_transforms_active()
    ):
        return portable
    return _native


_native = _load(os.environ.get("QGRAD_BACKEND", "").strip().lower() or "auto")
