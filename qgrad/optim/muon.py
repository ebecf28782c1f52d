"""Muon for matrices and AdamW for all else, as one optimizer."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from qgrad.common.sharding import sharded_like, whole
from qgrad.errors import SettingError

Group = dict[str, Any]

NS_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
ADJUSTMENTS: dict[str, Callable[[int, int], float]] = {
    "match_rms_adamw": lambda outputs, inputs: 0.2 * math.sqrt(max(outputs, inputs)),
    "original": lambda outputs, inputs: math.sqrt(max(1, outputs / inputs)),
}
"""The factor on a matrix's learning rate, under torch's names."""
_QUINTIC = 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-7


class Muon(Optimizer):
    """The groups with a `layout` step as under `torch.optim.Muon`, and the others as under `torch.optim.AdamW`.

    A layout says where a parameter has its matrices. In "out_in" and "in_out", any further axes count as inputs, as a
    filter's do. With "stacked_" in front, the first axis runs over matrices that are stepped each by itself.
    `qgrad.tasks.muon` makes such groups, and declares and checks the `settings`.
    """

    def __init__(self, params: Any, **settings: Any) -> None:
        super().__init__(params, {"layout": None} | settings)

    def matrices(self) -> set[Tensor]:
        """The parameters that do not take AdamW's step."""
        return {parameter for group in self.param_groups if group["layout"] for parameter in group["params"]}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, and return the closure's loss."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if any(parameter.grad.is_sparse for parameter in parameters):
                raise SettingError("Muon takes no sparse gradients. Build the embedding with sparse=False.")
            if group["layout"]:
                for parameter in parameters:
                    self._step_matrices(parameter, group)
            elif parameters:
                self._step_adamw(parameters, group)
        return loss

    def _step_matrices(self, parameter: Any, group: Group) -> None:
        state, gradient, momentum = self.state[parameter], parameter.grad, group["momentum"]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        mean = state["momentum_buffer"].lerp_(gradient, 1 - momentum)
        direction = whole(gradient.lerp(mean, momentum) if group["nesterov"] else mean)
        update = direction.to(NS_DTYPES[group["ns_dtype"]], copy=True)
        for part in update if group["layout"].startswith("stacked_") else [update]:
            filters = part.transpose(0, 1) if group["layout"].endswith("in_out") else part
            matrix = filters.flatten(1)
            filters.copy_(_orthogonalized(matrix, group["ns_steps"]).reshape(filters.shape))
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        rate = group["lr"] * ADJUSTMENTS[group["adjust_lr"]](*matrix.shape)
        parameter.add_(sharded_like(update, parameter), alpha=-rate)

    def _step_adamw(self, parameters: list[Any], group: Group) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            has_complex=any(parameter.is_complex() for parameter in parameters),
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{key: group[key] for key in ("lr", "weight_decay", "eps")},
        )


def _orthogonalized(matrix: Tensor, steps: int) -> Tensor:
    """Newton-Schulz iteration: it keeps the singular vectors, and takes the singular values to about 1."""
    is_tall = matrix.shape[0] > matrix.shape[1]  # the Gram matrix of the shorter side is cheaper
    x, (linear, cubic, quintic) = matrix.T if is_tall else matrix, _QUINTIC
    x = x / x.norm().clamp(min=_LEAST_NORM)
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.T if is_tall else x
