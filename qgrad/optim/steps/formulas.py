"""SGD's and Adam's settings, as the terms and the numbers of a fused step."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.optim import SGD, Adam, AdamW, Optimizer

from qgrad.kernels.steps import Arithmetic, Coefficients
from qgrad.optim.muon import Muon
from qgrad.optim.state.inventory import stock_step

Group = Mapping[str, Any]


class Formula(NamedTuple):
    """The terms of one parameter group's step, and the names of the buffers that it keeps."""

    arithmetic: Arithmetic
    buffers: tuple[str, ...]


def has_formula(stock_class: type[Optimizer]) -> bool:
    """Whether it is SGD, Adam or AdamW, or a subclass that steps as they do."""
    return any(
        issubclass(stock_class, cls) and stock_step(stock_class) is stock_step(cls) for cls in (SGD, Adam, AdamW)
    )


def formula_of(stock_class: type[Optimizer], group: Group, reads_coded: bool) -> Formula | None:
    """That of a group as it stands, if it has one."""
    if stock_class is Muon and not group["layout"]:
        stock_class, group = AdamW, {**group, "decoupled_weight_decay": True, "amsgrad": False}
    if not has_formula(stock_class):
        return None
    decay = "gradient" if group["weight_decay"] else None
    if issubclass(stock_class, SGD):
        has_momentum = bool(group["momentum"])
        arithmetic = Arithmetic("sgd", decay, bool(group["nesterov"]) and has_momentum, reads_coded)
        return Formula(arithmetic, ("momentum_buffer",) * has_momentum)
    decay = "weights" if decay and group.get("decoupled_weight_decay") else decay
    buffers = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + bool(group["amsgrad"])]
    return Formula(Arithmetic("adam", decay, False, reads_coded), buffers)


def coefficients_of(formula: Formula, group: Group, count: float, factor: float) -> Coefficients:
    """For a parameter's `count`-th step, with `factor` on its gradient."""
    rate, decay, sign = float(group["lr"]), float(group["weight_decay"]), -1.0 if group.get("maximize") else 1.0
    if formula.arithmetic.rule == "sgd":
        return Coefficients(factor, sign, decay, rate, float(group["momentum"]), 1 - group["dampening"]).rounded()
    first, second = map(float, group["betas"])
    return Coefficients(
        factor,
        sign,
        decay=1 - rate * decay if formula.arithmetic.decay == "weights" else decay,
        rate=rate / (1 - first**count),
        keep=first,
        take=1 - first,
        keep_square=second,
        take_square=1 - second,
        per_root=1 / math.sqrt(1 - second**count),
        epsilon=group["eps"],
    ).rounded()
