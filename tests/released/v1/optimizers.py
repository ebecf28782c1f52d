"""Quantized optimizers with their models, as a user of the release built them."""

import torch
from released.v1.inputs import filled, noise
from torch import nn

import qgrad


def network(seed):
    return filled(nn.Sequential(nn.Linear(20, 8), nn.LayerNorm(8), nn.Linear(8, 2)), seed)


def _sgd(parameters):
    return torch.optim.SGD(parameters, lr=2**-4, momentum=0.875)


def fixed_point(seed):
    model = network(seed)
    groups = [
        {"params": [*model[0].parameters(), *model[2].parameters()]},
        {"params": model[1].parameters(), "weights": None, "buffers": "bf16", "grad_scale": 0.25},
    ]
    settings = {"weights": "q2.6:sr", "grads": "e5m2:sr", "buffers": {"momentum_buffer": "q4.4:sr"}, "grad_scale": 0.5}
    return model, qgrad.quantize_optimizer(_sgd(groups), **settings, seed=seed)


def accumulator(seed):
    model = network(seed)
    return model, qgrad.quantize_optimizer(_sgd(model.parameters()), weights="sign", accumulator="q4.8:sr", seed=seed)


def kahan(seed):
    model = network(seed)
    return model, qgrad.quantize_optimizer(_sgd(model.parameters()), weights="e4m3", accumulator="kahan", seed=seed)


def packed(seed):
    model = network(seed)
    buffers = {"default": "dyn4:sr", "second_moments": "udyn8:sr"}
    settings = {"weights": "int4@channel", "accumulator": "bf16:sr", "buffers": buffers, "packed": True}
    return model, qgrad.quantize_optimizer(torch.optim.AdamW(model.parameters(), lr=0.05), **settings, seed=seed)


def stored_weights(seed):
    """Coding these weights again would move them, so the layers must know that the optimizer has done it."""
    model = qgrad.quantize_model(network(seed), qgrad.Rule(weight="smaq:rne", bias="mxfp4:pow2up"))
    return model, qgrad.quantize_optimizer(_sgd(model.parameters()), weights=model, seed=seed)


OPTIMIZERS = {build.__name__: build for build in (fixed_point, accumulator, kahan, packed, stored_weights)}


def take_steps(model, optimizer, seed):
    """The weights after three steps. Their gradients are given, so no matmul has a say."""
    for step in range(3):
        for name, parameter in model.named_parameters():
            parameter.grad = noise(parameter.shape, (seed, step, name))
        optimizer.step()
    optimizer.zero_grad()
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def predict(model):
    return model(noise((3, 20), "examples")).detach()
