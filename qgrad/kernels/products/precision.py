"""Overrides torch's global switches of precision for the length of a product.

torch has no such argument for a single call. The switches are shared by all threads, so they are put back only when
the last product that needs them has ended.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from qgrad.common.torch_private import get_float32_precision, set_float32_precision


class _Switch(NamedTuple):
    """`find` returns its setting if that loses precision, and otherwise something false."""

    find: Callable[[], Any]
    turn_off: Callable[[], object]
    restore: Callable[[Any], None]


class FullPrecision:
    """A context in which some switches are off. It may be entered in one thread and left in another."""

    def __init__(self, switches: Sequence[_Switch]) -> None:
        self._switches, self._lock, self._depth = switches, threading.Lock(), 0
        self._before: list[tuple[_Switch, Any]] = []

    def is_needed(self) -> bool:
        """Whether any of its switches is on, or is being held off by another thread."""
        return bool(self._before) or any([switch.find() for switch in self._switches])  # noqa: C419  (it is quicker)

    def __enter__(self) -> None:
        with self._lock:
            self._depth += 1
            for switch in self._switches:
                if setting := switch.find():
                    self._before.append((switch, setting))
                    switch.turn_off()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            while self._before and not self._depth:
                switch, setting = self._before.pop(0)
                switch.restore(setting)


def _float32_switch(backend: str, kind: str) -> _Switch:
    def find() -> str | None:
        precision = get_float32_precision(backend, kind)
        return precision if precision in ("tf32", "bf16") else None

    def restore(precision: str) -> None:
        set_float32_precision(backend, kind, "none")  # it may have been following another, and should go on doing so
        if get_float32_precision(backend, kind) != precision:
            set_float32_precision(backend, kind, precision)

    return _Switch(find, functools.partial(set_float32_precision, backend, kind, "ieee"), restore)


def _cublas_switch(name: str) -> _Switch:
    write = functools.partial(setattr, torch.backends.cuda.matmul, name)
    return _Switch(functools.partial(getattr, torch.backends.cuda.matmul, name), functools.partial(write, False), write)


FLOAT32_PRODUCTS = {
    (device, kind): FullPrecision([_float32_switch(backend, kind)])
    for device, backend in (("cuda", "cuda"), ("cpu", "mkldnn"))
    for kind in ("matmul", "conv", "rnn")
}
"""By the type of device and the kind of product: float32 is multiplied as it is, and not in TF32 or bfloat16."""

FLOAT32_SUMS = {
    torch.bfloat16: FullPrecision([_cublas_switch("allow_bf16_reduced_precision_reduction")]),
    torch.float16: FullPrecision(
        [_cublas_switch(name) for name in ("allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation")]
    ),
}
"""By the operands' dtype: cuBLAS keeps all partial sums in float32."""
