"""The native back end: one C++ extension for CPU tensors. Importing this fails if that was not built."""

from functools import partial

import torch

from qgrad.kernels.native.calls import (
    card_matmul,
    decode,
    encode,
    find_clipped,
    find_scales,
    fingerprint,
    hadamard,
    mark_invalid,
    matmul,
    overwrite,
    pack_codes,
    round_and_find_clipped,
    round_values,
    unpack_codes,
)
from qgrad.kernels.native.s2fp8 import s2fp8_decode, s2fp8_encode, s2fp8_round
from qgrad.kernels.native.smaq import smaq_counts, smaq_decode, smaq_encode, smaq_round
from qgrad.kernels.native.steps import fused_step
from qgrad.kernels.native.sums import LOOPS, count_updates, tally, tally_coded, tally_round_trip
from qgrad.kernels.portable import statistics
from qgrad.kernels.portable.products import carrying
from qgrad.kernels.portable.products.carrying import advance_histories
from qgrad.kernels.portable.products.tensor_cores import scale_sums
from qgrad.kernels.portable.smaq import clipped

__all__ = [
    "advance_histories",
    "card_matmul",
    "count_updates",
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
    "s2fp8_decode",
    "s2fp8_encode",
    "s2fp8_round",
    "scale_sums",
    "smaq_counts",
    "smaq_decode",
    "smaq_encode",
    "smaq_round",
    "tally",
    "tally_coded",
    "tally_round_trip",
    "unpack_codes",
]

NAME = "native"


def supports(operation: str, device: torch.device, in_float64: bool) -> bool:
    """Everything on the CPU that float32 can hold."""
    return device.type == "cpu" and not in_float64


carry = partial(carrying.carry, carrying.Operations(round_values, find_scales, hadamard))
mean_magnitudes = partial(statistics.mean_magnitudes, LOOPS)
smaq_clipped = partial(clipped, LOOPS)
