"""Makes a job on an accelerator repeat to the bit, as far as torch's operators can."""

import functools
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from qgrad.common.torch_private import unregister

# These have a deterministic form, but under `warn_only` they warn instead of taking it.
_ATTENTION_GRADIENTS = (
    "_scaled_dot_product_efficient_attention_backward",
    "_scaled_dot_product_flash_attention_backward",
)
_ENVIRONMENT = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NCCL_ALGO": "^NVLS",  # as torch sets it, but only for ranks that join after determinism was asked for
}
_HAS_NO_SUCH_FORM = re.compile(r"(.+?) does not have a deterministic implementation")


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """Ask for deterministic algorithms inside. An operator that has none says so once, and runs.

    The CPU is left alone: its runs repeat as they are, and torch's other algorithms would change their bits.
    """
    if device.type == "cpu":
        yield
        return
    with ExitStack() as undo:
        was_on, warned = (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        undo.callback(torch.use_deterministic_algorithms, was_on, warn_only=warned)
        torch.use_deterministic_algorithms(True, warn_only=True)
        for owner, name, value in (
            (torch.utils.deterministic, "fill_uninitialized_memory", False),  # a pass over every `empty` tensor
            (torch.backends.cudnn, "deterministic", True),
            (torch.backends.cudnn, "benchmark", False),  # timings would pick the algorithm
        ):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        # cuDNN's attention has no deterministic form, yet under `warn_only` torch may prefer it.
        undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
        for name in _ENVIRONMENT.keys() - os.environ.keys():
            undo.callback(os.environ.pop, name, None)
            os.environ[name] = _ENVIRONMENT[name]
        undo.enter_context(_strict_attention())
        undo.enter_context(_telling_once(device))
        yield


@contextmanager
def _strict_attention() -> Iterator[None]:
    """Turn `warn_only` off around attention's gradients.

    The dispatcher is the one place that sees them in the backward pass's thread and in compiled code alike. Every
    call passes its key BackendSelect, at which these operators have no kernel to displace.
    """
    library = torch.library.Library("aten", "IMPL")
    try:
        for name in _ATTENTION_GRADIENTS:
            kernel = functools.partial(_run_strictly, getattr(torch.ops.aten, name).default)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
        yield
    finally:
        unregister(library)


def _run_strictly(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        return operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)
    finally:
        torch.set_deterministic_debug_mode(before)


@contextmanager
def _telling_once(device: torch.device) -> Iterator[None]:
    """torch warns at each call of such an operator, and of a setting that the user never made."""
    told, show = set(), warnings.showwarning

    def tell(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        found = _HAS_NO_SUCH_FORM.match(str(message))
        if found is None:
            show(message, *args, **kwargs)
        elif found[1] not in told:
            told.add(found[1])
            text = f"{found[1]} has no deterministic form on {device.type}, so this run may not repeat to the bit."
            show(UserWarning(text), *args, **kwargs)

    with warnings.catch_warnings():
        warnings.showwarning = tell
        yield
