"""Checks a kernel against the portable one on the CPU, the first time that it meets a device.

The check runs on miniatures of the call's own tensors, so that it reaches the same compiled kernel.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from qgrad.kernels import portable
from qgrad.kernels.interface import Backend
from qgrad.kernels.miniatures import Miniature
from qgrad.kernels.steps import Batch


@dataclass
class Probe:
    """What is known of each back end on each device.

    Attributes:
        failures: Why a back end, by name, is not used for an operation on a device.
    """

    failures: dict[tuple[str, str, torch.device], str] = field(default_factory=dict)
    _passed: set[tuple[str, torch.device, Miniature]] = field(default_factory=set)

    def trusts(self, backend: Backend, operation: str, arguments: Sequence[Any]) -> bool:
        """Whether `backend` may take this call."""
        device = arguments[0].device
        if (backend.NAME, operation, device) in self.failures:
            return False
        miniature = Miniature.of(operation, arguments)
        if (backend.NAME, device, miniature) in self._passed:
            return True
        try:
            problem = _compare(backend, miniature, device)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers and drivers fail in many ways
            problem = str(error) or type(error).__name__
        if problem is None:
            self._passed.add((backend.NAME, device, miniature))
        else:
            self.turn_down(backend, operation, device, problem)
        return problem is None

    def has_failed(self, backend: Backend, operation: str, device: torch.device) -> bool:
        """Whether `backend` has been turned down for `operation` there. Without an index, on any such device."""
        return any(
            (name, failed, where.type) == (backend.NAME, operation, device.type) and device.index in (None, where.index)
            for name, failed, where in self.failures
        )

    def turn_down(self, backend: Backend, operation: str, device: torch.device, problem: str) -> None:
        """Use `backend` no more for `operation` on `device`. The first such case there is told."""
        is_first = not any((name, where) == (backend.NAME, device) for name, _, where in self.failures)
        self.failures[backend.NAME, operation, device] = problem = problem.strip().splitlines()[-1][:300]
        if is_first:
            warnings.warn(
                f"qgrad's {backend.NAME} kernel for {operation} failed its check on {device}: {problem.rstrip('.')}. A "
                "slower back end takes over, with the right results. `qgrad doctor` checks the other kernels.",
                stacklevel=1,
            )


def _compare(backend: Backend, miniature: Miniature, device: torch.device) -> str | None:
    """What is wrong, if anything."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        for is_wild in (False, True):  # one huge value would send the others under its scale to zero
            results = []
            for each, where in ((backend, device), (portable, torch.device("cpu"))):
                arguments = miniature.arguments(is_wild, where)
                result = getattr(each, miniature.operation)(*arguments)
                if result is None:
                    result = _outcome(arguments[0]) if isinstance(arguments[0], Batch) else arguments[0]
                results.append(result if isinstance(result, tuple) else [result])
            if not all(map(_same_bits, *results)):
                return "its results differ from the CPU's" + " for extreme values" * is_wild
    return None


def _outcome(batch: Batch) -> tuple[Tensor, ...]:
    """What a fused step has written. Bytes that have lost a value decode to NaN, whatever they are."""
    pairs = [pair for member in batch.members for pair in zip(member.tensors, member.lost, strict=True)]
    return tuple(part for x, lost in pairs for part in ((x,) if lost is None else (x.masked_fill(lost, 0), lost)))


def _same_bits(actual: Tensor | bool, expected: Tensor | bool) -> bool:
    """Any NaN equals any other."""
    actual, expected = torch.as_tensor(actual).cpu(), torch.as_tensor(expected).cpu()
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    same = (actual == expected) & (actual.signbit() == expected.signbit())
    return bool((same | (actual.isnan() & expected.isnan())).all())
