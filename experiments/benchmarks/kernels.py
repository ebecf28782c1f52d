"""The fixed-point round trip, against a copy of the same tensor."""

from collections.abc import Sequence
from functools import partial

import torch

import qgrad
from experiments.benchmarks.peers import fixed_point_peers
from experiments.benchmarks.timing import Candidates, compare


def _candidates(size: int) -> Candidates:
    x = torch.randn(size)
    candidates: dict = {"`clone`": x.clone}
    for rounding in ("nearest", "stochastic"):
        functions = {"qgrad": qgrad.FixedPoint(4, 12, rounding=rounding)} | fixed_point_peers(rounding)
        candidates |= {f"{name}, {rounding}": partial(function, x) for name, function in functions.items()}
    return candidates


def run(threads: Sequence[int]) -> None:
    """Print the table."""
    cases = {"2^20": partial(_candidates, 2**20), "1,024": partial(_candidates, 1024)}
    compare("q4.12", cases, threads, rounds=11, repeats=5)
