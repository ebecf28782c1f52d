"""A quantized step with the Meter on, against the same step without it."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

import qgrad
from experiments.benchmarks.counting import SHAPE, in_fixed_point, training_step
from experiments.benchmarks.steps import MODELS
from experiments.benchmarks.timing import Candidates, compare


def _both_ways(step: Callable[[], object]) -> Candidates:
    def measured() -> object:
        with qgrad.Meter() as meter:
            step()
        return meter.summary()

    return {"plain": step, "measured": measured}


def _training(make_model: Callable[[], nn.Module], fused: bool) -> Candidates:
    return _both_ways(training_step(model := make_model(), in_fixed_point(model, one_pass=fused), (128, *SHAPE)))


def _fixed_point_sgd() -> Candidates:
    optimizer = in_fixed_point(model := MODELS["MLP"]())
    training_step(model, optimizer, (128, *SHAPE))()
    return _both_ways(optimizer.step)


def _packed_adamw(tensors: int, size: int) -> Candidates:
    parameters = [nn.Parameter(torch.randn(size)) for _ in range(tensors)]
    for parameter in parameters:
        parameter.grad = torch.randn(size)
    buffers = {"exp_avg": "dyn8", "exp_avg_sq": "udyn8"}
    return _both_ways(qgrad.quantize_optimizer(torch.optim.AdamW(parameters), buffers=buffers, packed=True).step)


def run(threads: Sequence[int]) -> None:
    """Print the tables."""
    for title, fused in (("Step", False), ("Fused step", True)):
        compare(title, {name: partial(_training, make, fused) for name, make in MODELS.items()}, threads, rounds=11)
    optimizers: dict[str, Callable[[], Candidates]] = {
        "The MLP's SGD": _fixed_point_sgd,
        "8-bit AdamW, 8 x 2^20": partial(_packed_adamw, 8, 2**20),
        "8-bit AdamW, 300 x 256": partial(_packed_adamw, 300, 256),
    }
    compare("The optimizer alone", optimizers, threads, rounds=7)
