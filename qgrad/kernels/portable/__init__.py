"""The portable back end: torch ops for any device. It is the definition that the other two must equal."""

from functools import partial

import torch

from qgrad.kernels.portable import s2fp8, smaq, statistics
from qgrad.kernels.portable.elements.values import (
    decode,
    encode,
    find_clipped,
    find_scales,
    mark_invalid,
    overwrite,
    round_and_find_clipped,
    round_values,
)
from qgrad.kernels.portable.fingerprint import fingerprint
from qgrad.kernels.portable.hadamard import hadamard
from qgrad.kernels.portable.matmul import matmul
from qgrad.kernels.portable.packing import pack_codes, unpack_codes
from qgrad.kernels.portable.products import carrying
from qgrad.kernels.portable.products.carrying import advance_histories
from qgrad.kernels.portable.products.tensor_cores import card_matmul, scale_sums
from qgrad.kernels.portable.statistics import LOOPS, tally
from qgrad.kernels.portable.steps import fused_step

__all__ = [
    "advance_histories",
    "card_matmul",
    "decode",
    "encode",
    "find_clipped",
    "find_scales",
    "fingerprint",
    "fused_step",
    "hadamard",
    "mark_invalid",
    "matmul",
    "overwrite",
    "pack_codes",
    "round_and_find_clipped",
    "round_values",
    "scale_sums",
    "tally",
    "unpack_codes",
]

NAME = "portable"
_SUMMING_IN_FLOAT64 = ("mean_magnitudes", "smaq", "s2fp8", "matmul", "card_matmul", "scale_sums", "tally")


def supports(operation: str, device: torch.device, in_float64: bool) -> bool:
    """Everything, but for what needs float64 on Apple's GPUs, which have none."""
    return device.type != "mps" or not (in_float64 or operation.startswith(_SUMMING_IN_FLOAT64))


carry = partial(carrying.carry, carrying.Operations(round_values, find_scales, hadamard))
mean_magnitudes = partial(statistics.mean_magnitudes, LOOPS)
smaq_round, smaq_clipped, smaq_counts = smaq.round_trip, partial(smaq.clipped, LOOPS), smaq.counts
smaq_encode, smaq_decode = smaq.encode, smaq.decode
s2fp8_round, s2fp8_encode, s2fp8_decode = s2fp8.round_trip, s2fp8.encode, s2fp8.decode
