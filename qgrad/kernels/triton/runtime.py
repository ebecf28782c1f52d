"""Launching a kernel, and the little zeroed memory that some launches need."""

import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
import triton
from torch import Tensor

from qgrad.kernels.interface import KernelFailure
from qgrad.kernels.random import as_int64

Function = TypeVar("Function", bound=Callable[..., Any])

INTERPRETED: bool = triton.knobs.runtime.interpret
_POOL_BYTES = 1 << 15
_ALIGNMENT = 16


def device_function(function: Function) -> Function:
    """`triton.jit` for what only kernels call. The interpreter runs a plain function many times quicker."""
    return function if INTERPRETED else triton.jit(function)


def exact_options(is_amd: bool) -> dict[str, bool]:
    """Keeps the compiler from contracting a multiply and an add, and NVIDIA's library from flushing subnormals."""
    return {"enable_fp_fusion": False} | ({} if is_amd else {"enable_reflect_ftz": False})


_OPTIONS = exact_options(torch.version.hip is not None)


def run_kernel(kernel: Any, programs: int, arguments: tuple[Any, ...], warps: int) -> None:
    """Hand a launch to Triton. The first argument is a tensor on the device that is to run it."""
    if INTERPRETED:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            kernel[(programs,)](*arguments)
        return
    with torch.cuda.device(arguments[0].device):
        kernel[(programs,)](*arguments, num_warps=warps, **_OPTIONS)


def launch(kernel: Any, programs: int, *arguments: Any, warps: int = 4) -> None:
    """Run `programs` programs of a kernel, which is compiled first if it must be."""
    try:
        run_kernel(kernel, programs, arguments, warps)
    except Exception as error:  # compilers and drivers fail in many ways
        raise KernelFailure(f"it did not compile or launch ({' '.join(str(error).split())[-200:]})") from error


def readable(x: Tensor) -> Tensor:
    """`x`, with its values in its memory."""
    return x.detach().resolve_neg() if x.is_neg() else x


def aligned(data: Tensor) -> Tensor:
    """Bytes whose first few can be read as float32s."""
    return (
        data if data.is_contiguous() and data.data_ptr() % 4 == 0 else data.clone(memory_format=torch.contiguous_format)
    )


def key_arguments(key: int | Tensor, like: Tensor) -> tuple[int, Tensor | None]:
    """A key as a number or, where reading that would wait for a device, as memory."""
    if isinstance(key, Tensor) and key.device.type == like.device.type:
        return 0, key.to(like.device)
    return as_int64(int(key)), None


def word_padded(nbytes: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Memory in whole 32-bit words for atomic operations, and its first `nbytes` as a tensor that claims no more."""
    padded = like.new_empty(-(-nbytes // 4) * 4, dtype=torch.uint8)
    return padded, padded if nbytes % 4 == 0 else padded.new_empty(0).set_(padded.untyped_storage()[:nbytes])


class _Pools(threading.local):
    def __init__(self) -> None:
        self.unused: dict[tuple[torch.device, int], Tensor] = {}


_pools = _Pools()


def zeros(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.zeros` without a launch for each: small ones are cut from a larger piece, and never handed out again."""
    nbytes, is_gpu = count * dtype.itemsize, device.type == "cuda"
    # A CUDA graph must hold the zeroing too, or a replay would find the last one's results.
    if nbytes > _POOL_BYTES // 2 or (is_gpu and torch.cuda.is_current_stream_capturing()):
        return torch.zeros(count, dtype=dtype, device=device)
    place = device, torch.cuda.current_stream(device).cuda_stream if is_gpu else 0
    unused = _pools.unused.get(place)
    if unused is None or len(unused) < nbytes:
        with torch.inference_mode(False):
            unused = torch.zeros(_POOL_BYTES, dtype=torch.uint8, device=device)
    _pools.unused[place] = unused[-(-nbytes // _ALIGNMENT) * _ALIGNMENT :]
    return unused[:nbytes].view(dtype)
