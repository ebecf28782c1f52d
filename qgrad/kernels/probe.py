"""Checks a kernel against the portable one on the CPU, the first time that it meets a device.

The check runs on miniatures of the call's own tensors, so that it reaches the same compiled kernel.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from qgrad.common import capture
from qgrad.kernels import portable
from qgrad.kernels.interface import OF_PRODUCTS, Backend
from qgrad.kernels.miniatures import Miniature
from qgrad.kernels.products.miniatures import ProductMiniature, tensors_in
from qgrad.kernels.steps import Batch

_MOST_CALLS = 1 << 16  # where shapes keep changing


@dataclass
class Probe:
    """What is known of each back end on each device.

    Attributes:
        failures: Why a back end, by name, is not used for an operation on a device.
        trusted_calls: The traits of calls that `trusts` has allowed, so that their like need not ask again.
    """

    failures: dict[tuple[str, str, torch.device], str] = field(default_factory=dict)
    trusted_calls: set[Hashable] = field(default_factory=set)
    _passed: set[tuple[str, torch.device, Hashable]] = field(default_factory=set)

    def trusts(self, backend: Backend, operation: str, arguments: Sequence[Any], traits: Hashable) -> bool:
        """Whether `backend` may take this call, and others with its `traits`."""
        kind: Any = ProductMiniature if operation in OF_PRODUCTS else Miniature
        device, miniature = arguments[0].device, kind.of(operation, arguments)
        if not self.passes(backend.NAME, operation, device, miniature, lambda: _compare(backend, miniature, device)):
            return False
        if len(self.trusted_calls) >= _MOST_CALLS:
            self.trusted_calls.clear()
        self.trusted_calls.add(traits)
        return True

    def passes(
        self, name: str, operation: str, device: torch.device, case: Hashable, check: Callable[[], str | None]
    ) -> bool:
        """Whether the kernels of this `name` are right for one `case`. The first time, `check` says what is wrong."""
        if (name, operation, device) in self.failures:
            return False
        if (name, device, case) in self._passed:
            return True
        if capture.is_capturing(device):
            capture.refuse("qgrad checks each kernel before its first use", "Run a step before you capture one")
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
                problem = check()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers and drivers fail in many ways
            problem = str(error) or type(error).__name__
        if problem is None:
            self._passed.add((name, device, case))
        else:
            self.turn_down(name, operation, device, problem)
        return problem is None

    def has_failed(self, backend: Backend, operation: str, device: torch.device) -> bool:
        """Whether `backend` has been turned down for `operation` there. Without an index, on any such device."""
        return any(
            (name, failed, where.type) == (backend.NAME, operation, device.type) and device.index in (None, where.index)
            for name, failed, where in self.failures
        )

    def turn_down(self, name: str, operation: str, device: torch.device, problem: str) -> None:
        """Use the kernels of this `name` no more for `operation` on `device`. The first such case there is told."""
        is_first = not any((who, where) == (name, device) for who, _, where in self.failures)
        self.failures[name, operation, device] = problem = problem.strip().splitlines()[-1][:300]
        self.trusted_calls.clear()
        if is_first:
            warnings.warn(
                f"qgrad's {name} kernel for {operation} failed its check on {device}: {problem.rstrip('.')}. A "
                "slower one takes over, with the right results. `qgrad doctor` checks the other kernels.",
                stacklevel=1,
            )


def _compare(backend: Backend, miniature: Miniature | ProductMiniature, device: torch.device) -> str | None:
    """What is wrong, if anything."""
    for is_wild in (False, True):  # one huge value would send the others under its scale to zero
        results = []
        for each, where in ((backend, device), (portable, torch.device("cpu"))):
            arguments = miniature.arguments(is_wild, where)
            result = getattr(each, miniature.operation)(*arguments)
            if miniature.operation in OF_PRODUCTS:  # some write to their arguments too
                result = tuple(x.float() if x.itemsize == 1 else x for x in tensors_in([result, arguments[1:]]))
            elif result is None:
                result = _outcome(arguments[0]) if isinstance(arguments[0], Batch) else arguments[0]
            results.append(result if isinstance(result, tuple) else [result])
        if not all(map(same_bits, *results)):
            return "its results differ from the CPU's" + " for extreme values" * is_wild
    return None


def _outcome(batch: Batch) -> tuple[Tensor, ...]:
    """What a fused step has written. Bytes that have lost a value decode to NaN, whatever they are."""
    pairs = [pair for member in batch.members for pair in zip(member.tensors, member.lost, strict=True)]
    return tuple(part for x, lost in pairs for part in ((x,) if lost is None else (x.masked_fill(lost, 0), lost)))


def same_bits(actual: Tensor | bool, expected: Tensor | bool) -> bool:
    """Whether two results are equal, signed zeros included. Any NaN equals any other."""
    actual, expected = torch.as_tensor(actual).cpu(), torch.as_tensor(expected).cpu()
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    same = (actual == expected) & (actual.signbit() == expected.signbit())
    return bool((same | (actual.isnan() & expected.isnan())).all())
