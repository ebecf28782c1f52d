"""A resnet18 step (batch 32, 3x32x32) with 8-bit weights and activations, beside Brevitas on the same network."""

from collections.abc import Callable, Sequence

import torch
import torchvision
from torch import nn

import qgrad
from experiments.benchmarks.counting import training_step
from experiments.benchmarks.peers import peer
from experiments.benchmarks.timing import Candidates, compare

SHAPE = (32, 3, 32, 32)


def _dynamic(model: nn.Module) -> nn.Module:
    return qgrad.quantize_model(model, qgrad.Rule(weight="int8@channel", bias="int8", output="uint8"))


def _calibrated(model: nn.Module) -> nn.Module:
    for _ in range(30):  # so that BatchNorm's running statistics are those of the data
        model(torch.randn(SHAPE))
    return qgrad.ptq(model, [torch.randn(SHAPE)], observer="histogram")


def _brevitas(model: nn.Module) -> nn.Module:
    """The weights and outputs of convolutions and the head: fewer sites than qgrad's, which has BatchNorm's too."""
    from brevitas import nn as qnn
    from brevitas import quant

    options = {"weight_quant": quant.Int8WeightPerChannelFloat, "output_quant": quant.Int8ActPerTensorFloat}
    for parent in list(model.modules()):
        for name, old in parent.named_children():
            if isinstance(old, nn.Conv2d):
                sizes = old.in_channels, old.out_channels, old.kernel_size, old.stride, old.padding
                setattr(parent, name, qnn.QuantConv2d(*sizes, bias=False, **options))
            elif isinstance(old, nn.Linear):
                setattr(parent, name, qnn.QuantLinear(old.in_features, old.out_features, bias=True, **options))
    return model


def _candidates() -> Candidates:
    setups: dict[str, Callable[[nn.Module], nn.Module]] = {
        "float32": lambda model: model,
        "qgrad, scales from each tensor": _dynamic,
        "qgrad, calibrated as for QAT": _calibrated,
    }
    if peer("brevitas"):
        setups["Brevitas"] = _brevitas
    models = {name: setup(torchvision.models.resnet18(num_classes=10)) for name, setup in setups.items()}
    return {
        name: training_step(model, torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9), SHAPE)
        for name, model in models.items()
    }


def run(threads: Sequence[int]) -> None:
    """Print the table."""
    compare("resnet18 step", {"": _candidates}, threads, rounds=15)
