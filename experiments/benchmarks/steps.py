"""One training step at batch 128 with weights, outputs, both gradients and momentum in q4.12:sr."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from experiments.benchmarks.counting import SHAPE, in_fixed_point, sgd, training_step
from experiments.benchmarks.peers import fixed_point_peers
from experiments.benchmarks.timing import Candidates, compare, keep_freed_memory
from qgrad.tasks.models.classifiers import cnn, mlp

MODELS = {"MLP": lambda: mlp(SHAPE, 10, hidden=(1000, 1000)), "CNN": lambda: cnn(SHAPE, 10)}


def _with_function(model: nn.Module, function: Callable[[Tensor], Tensor]) -> torch.optim.Optimizer:
    """The same tensors through a peer's function, with none of qgrad's machinery around it."""

    class Both(torch.autograd.Function):
        forward = staticmethod(lambda _, x: function(x))
        backward = staticmethod(lambda _, gradient: function(gradient.contiguous()))

    def code_gradients(*_: object) -> None:
        for parameter in model.parameters():
            parameter.grad = function(parameter.grad)

    def code_state(*_: object) -> None:
        for parameter in model.parameters():
            parameter.data = function(parameter.data)
            optimizer.state[parameter]["momentum_buffer"] = function(optimizer.state[parameter]["momentum_buffer"])

    for layer in model.children():
        if list(layer.parameters()):
            layer.register_forward_hook(lambda _, inputs, output: Both.apply(output))
    optimizer = sgd(model)
    optimizer.register_step_pre_hook(code_gradients)
    optimizer.register_step_post_hook(code_state)
    return optimizer


def _candidates(make_model: Callable[[], nn.Module]) -> Candidates:
    setups: dict[str, Callable[[nn.Module], torch.optim.Optimizer]] = {
        "float32": sgd,
        "qgrad": in_fixed_point,
        "qgrad, weights also coded on each read": lambda model: in_fixed_point(model, on_read=True),
    }
    for name, function in fixed_point_peers("stochastic").items():
        setups[name] = lambda model, function=function: _with_function(model, function)
    return {name: training_step(model := make_model(), setup(model), (128, *SHAPE)) for name, setup in setups.items()}


def run(threads: Sequence[int]) -> None:
    """Print the table."""
    keep_freed_memory()
    compare("Step", {name: partial(_candidates, make) for name, make in MODELS.items()}, threads, rounds=15)
