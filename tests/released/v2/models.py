"""Quantized models in what the second release added. Their pickles import this module by its name."""

import torch
from released.v1.inputs import filled, noise
from released.v1.models import IMAGE, ROWS, SEQUENCE, SideBySide
from torch import nn

import qgrad
from qgrad import Policy, Quantizer, Rule

WIDE = (3, 32)


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.relu = nn.Linear(4, 4), nn.ReLU()

    def forward(self, x):
        mixed = nn.functional.scaled_dot_product_attention(x, x, self.relu(self.fc(x)))
        return self.relu(mixed @ x.mT @ x + x)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.zeros(2, 3, 4))

    def forward(self, x):
        return x @ self.stack.mT


def _by_layer(model, seed, **settings):
    rules = {name: Rule(match=name, **own) for name, own in settings.items()}
    return qgrad.quantize_model(filled(model, seed), Policy(rules))


def formats(seed):
    """Those that need version 2 of a packed file, and the release's new ones."""
    names = ["nvfp4", "nvfp4:four6", "ternary", "int4@8:mse", "e4m3fnuz@token", "int4@channel:full"]
    layers = {f"fc{at}": (nn.Linear(32, 3), WIDE) for at in range(len(names))}
    model = SideBySide(**layers, experts=(Experts(), SEQUENCE), squares=(nn.Linear(32, 3), WIDE))
    settings = {f"fc{at}": {"weight": name} for at, name in enumerate(names)}
    experts = {"weight": "int4@channel", "stacked": "out_in"}
    return _by_layer(model, seed, **settings, experts=experts, squares={"matmuls": "nvfp4_nearest"})


def packed_weights(seed):
    model = SideBySide(
        linear=(nn.Linear(32, 3), WIDE), conv=(nn.Conv2d(2, 2, 2), IMAGE), trains=(nn.Linear(4, 3), ROWS)
    )
    model = _by_layer(model, seed, linear={"weight": "nf4"}, conv={"weight": "int4@channel"}, trains={"weight": "q2.4"})
    for layer in (model.linear, model.conv):
        layer.weight.requires_grad_(False)
    qgrad.pack_weights(model)
    return model


def calls(seed):
    rules = {
        "sums": Rule(match="block", ops="add", output="q4.6"),
        "products": Rule(match="block", ops="matmul", matmuls="fp8"),
        "attention": Rule(match="block", attention={"key": "int8@token", "probs": "uq0.8"}),
        "relu": Rule(match="block.relu", output=Quantizer("uint8", observer="moving_average"), per_call=True),
    }
    model = qgrad.quantize_model(filled(SideBySide(block=(Attends(), SEQUENCE)), seed), Policy(rules))
    with torch.no_grad():
        model.eval()(**model.inputs("sites"))
    return model.train()


def recipes(seed):
    layers = {name: (nn.Linear(32, 3), WIDE) for name in ("fp8", "bitnet", "sums", "estimated")}
    return _by_layer(
        SideBySide(**layers),
        seed,
        fp8={"matmuls": "fp8"},
        bitnet={"matmuls": "bitnet"},
        sums={"accumulate": {"output": "q4.8", "weight_grad": "e5m4"}, "chunk": 4, "bias_in_sum": True},
        estimated={
            "weight": Quantizer("int3@channel", estimator="ewgs"),
            "output": Quantizer("q3.3", estimator="trust"),
        },
    )


def gptq(seed):
    model = _by_layer(SideBySide(fc=(nn.Linear(32, 3), WIDE)), seed, fc={"weight": "int4@8"})
    qgrad.gptq(model.fc, [noise((64, 32), "calibration")])
    return model


MODELS = {build.__name__: build for build in (formats, packed_weights, calls, recipes, gptq)}
PACKED = ["formats", "packed_weights", "gptq"]
