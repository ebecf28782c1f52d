"""Quantizers, the rules and policies that attach them to a model, and calibration."""

import importlib
from typing import Any

from qgrad.nn.conversion.convert import finish_folding, quantize_model, recover, set_policy
from qgrad.nn.conversion.coverage import coverage, sites
from qgrad.nn.conversion.post_training import ptq, qat
from qgrad.nn.layers.base import QuantizedLayer
from qgrad.nn.layers.modules import Add, MCDropout, MCDropout1d, MCDropout2d, MCDropout3d
from qgrad.nn.layers.shared_histories import reduce_histories
from qgrad.nn.layers.stock import register_layer
from qgrad.nn.products.matmul import matmul
from qgrad.nn.products.recipes import Matmuls, Operand
from qgrad.nn.products.weight_cache import cached_weights
from qgrad.nn.quantizers.calibration import calibrate
from qgrad.nn.quantizers.observers import Observer
from qgrad.nn.quantizers.quantizer import Quantizer
from qgrad.nn.rules.policy import Policy, Rule
from qgrad.nn.saved.compress import compress_saved

__all__ = [
    "Add",
    "MCDropout",
    "MCDropout1d",
    "MCDropout2d",
    "MCDropout3d",
    "Matmuls",
    "Observer",
    "Operand",
    "Policy",
    "QuantizedLayer",
    "Quantizer",
    "Rule",
    "cached_weights",
    "calibrate",
    "compress_saved",
    "coverage",
    "export_integers",
    "finish_folding",
    "load_packed",
    "matmul",
    "ptq",
    "qat",
    "quantize_model",
    "recover",
    "reduce_histories",
    "register_layer",
    "save_packed",
    "set_policy",
    "sites",
]


def __getattr__(name: str) -> Any:
    if name in ("export_integers", "load_packed", "save_packed"):  # they live in a package above this one
        return getattr(importlib.import_module("qgrad"), name)
    raise AttributeError(f"module 'qgrad.nn' has no attribute '{name}'")
