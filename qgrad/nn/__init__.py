"""Quantizers, the rules and policies that attach them to a model, and calibration."""

from qgrad.nn.accumulation import matmul
from qgrad.nn.attached import QuantizedLayer
from qgrad.nn.calibration import calibrate, ptq, qat
from qgrad.nn.convert import quantize_model, recover, set_policy
from qgrad.nn.coverage import coverage, sites
from qgrad.nn.layers import register_layer
from qgrad.nn.modules import Add, MCDropout, MCDropout1d, MCDropout2d, MCDropout3d
from qgrad.nn.observers import Observer
from qgrad.nn.policy import Policy, Rule
from qgrad.nn.quantizer import Quantizer
from qgrad.nn.recipes import Matmuls, Operand
from qgrad.nn.saved import compress_saved
from qgrad.nn.shared_histories import reduce_histories
from qgrad.nn.weight_files import export_integers, load_packed, save_packed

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
    "calibrate",
    "compress_saved",
    "coverage",
    "export_integers",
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
