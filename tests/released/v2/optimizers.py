"""Quantized optimizers whose state has version 2, with their models."""

import torch
from released.v1.optimizers import network

import qgrad


def fused_adamw(seed):
    model, buffers = network(seed), {"default": "dyn8", "second_moments": "udyn8:sr"}
    adamw = torch.optim.AdamW(model.parameters(), lr=0.05)
    return model, qgrad.quantize_optimizer(adamw, buffers=buffers, packed=True, fused=True, seed=seed)


def fused_sgd(seed):
    model = network(seed)
    sgd = torch.optim.SGD(model.parameters(), lr=2**-4, momentum=0.875)
    settings = {"weights": "q2.6:sr", "grads": "e5m2:sr", "buffers": "q4.4:sr", "accumulator": "kahan:bf16"}
    return model, qgrad.quantize_optimizer(sgd, **settings, fused=True, use_coded_buffers=True, seed=seed)


def fingerprints(seed):
    """Coding these weights again would move them."""
    model = qgrad.quantize_model(network(seed), qgrad.Rule(weight="int4@4:mse", bias="mxfp4:pow2up"))
    sgd = torch.optim.SGD(model.parameters(), lr=2**-4, momentum=0.875)
    return model, qgrad.quantize_optimizer(sgd, weights=model, accumulator="bf16:sr", packed=True, seed=seed)


OPTIMIZERS = {build.__name__: build for build in (fused_adamw, fused_sgd, fingerprints)}
