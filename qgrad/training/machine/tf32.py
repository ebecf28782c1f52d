"""Sets torch's TF32 switches for the length of a job.

torch has old switches (`allow_tf32`) and new ones (`fp32_precision`), and raises when an old one is read while the
new ones disagree. A model or the compiler may read either kind, so both are set, and both are put back.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def using_tf32(allowed: bool, device: torch.device) -> Iterator[None]:
    """Allow or forbid TF32 in CUDA's matmuls, convolutions and recurrent layers. Other devices are left alone."""
    if allowed and not _has_tf32(device):
        warnings.warn(f"trainer.tf32=true has no effect: {device} has no TF32, so it stays in float32.", stacklevel=1)
    if device.type != "cuda":
        yield
        return
    with _restoring():
        _set_old_switches("high" if allowed else "highest", allowed)
        for switch in _cuda_switches():
            switch.fp32_precision = "tf32" if allowed else "ieee"
        yield


def _has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_tf32_supported() and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def _cuda_switches() -> list[Any]:
    """The first is the one that the others follow when they are "none"."""
    cudnn: Any = torch.backends.cudnn
    return [cudnn, cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul]


def _cpu_switch() -> Any:
    """The old switch of matmuls sets this one too."""
    return torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


@contextmanager
def _restoring() -> Iterator[None]:
    new = [(switch, switch.fp32_precision) for switch in (*_cuda_switches(), _cpu_switch())]
    old = _uncover_old_switches()
    try:
        yield
    finally:
        _set_old_switches(*old)
        for switch, precision in new:
            switch.fp32_precision = "none"  # it may have been following another, and should go on doing so
            if switch.fp32_precision != precision:
                switch.fp32_precision = precision


@contextmanager
def _without_advice() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Please use the new API settings")  # torch 2.9's, at any old switch
        yield


def _uncover_old_switches() -> tuple[str, bool]:
    """The old switches of matmuls and of cuDNN. This overwrites the new ones, which may forbid reading them."""
    for switch in (*_cuda_switches(), _cpu_switch()):
        switch.fp32_precision = "ieee"
    with _without_advice():
        matmuls = torch.get_float32_matmul_precision()
        try:
            return matmuls, torch.backends.cudnn.allow_tf32
        except RuntimeError:  # it disagrees with "ieee"
            return matmuls, True


def _set_old_switches(matmuls: str, cudnn: bool) -> None:
    with _without_advice():
        torch.set_float32_matmul_precision(matmuls)
        torch.backends.cudnn.allow_tf32 = cudnn
    if matmuls == "high":
        _cpu_switch().fp32_precision = "ieee"  # TF32 is meant for the GPU only
