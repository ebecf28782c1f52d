"""Ratios of times on a GPU, beside their targets for an H100."""

from collections.abc import Callable, Mapping
from functools import partial

import torch

from experiments.benchmarks.timing import Candidates, medians


def ratios(
    candidates: Candidates, device: torch.device, targets: Mapping[str, float], repeats: int, rounds: int = 7
) -> dict[str, str]:
    """The first candidate's time, and the others' ratios to it.

    There are `repeats` calls between two waits for the device, so that launching overlaps with running as in training.
    """

    def repeated(call: Callable[[], object]) -> None:
        for _ in range(repeats):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    (first, base), *rest = medians({name: partial(repeated, call) for name, call in candidates.items()}, rounds).items()
    cells = {name: beside_target(seconds / base, "x", targets.get(name)) for name, seconds in rest}
    return {first: f"{base / repeats * 1e3:.3g} ms"} | cells


def beside_target(figure: float, unit: str, target: float | None) -> str:
    """A table's cell."""
    verdict = "" if target is None else f" ({'meets' if figure <= target else 'MISSES'} {target})"
    return f"{figure:.2f}{unit}{verdict}"
