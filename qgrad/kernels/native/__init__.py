"""The native back end: one C++ extension for CPU tensors. Importing this fails if that was not built."""

from functools import partial

import torch

from qgrad.kernels.native import calls
from qgrad.kernels.native.calls import (
    decode,
    encode,
    find_clipped,
    fingerprint,
    hadamard,
    matmul,
    overwrite,
    pack_codes,
    round_and_find_clipped,
    round_values,
    tally,
    unpack_codes,
)
from qgrad.kernels.native.steps import fused_step
from qgrad.kernels.portable import s2fp8, smaq, statistics
from qgrad.kernels.portable.loops import Loops

__all__ = [
    "decode",
    "encode",
    "find_clipped",
    "fingerprint",
    "fused_step",
    "hadamard",
    "matmul",
    "overwrite",
    "pack_codes",
    "round_and_find_clipped",
    "round_values",
    "tally",
    "unpack_codes",
]

NAME = "native"
_LOOPS = Loops(
    lambda count: count,  # one piece: a call's random bits start at index 0
    calls.moments,
    calls.unscaled_codes,
    pack_codes,
    unpack_codes,
    calls.smaq_codes,
    calls.smaq_values,
    calls.smaq_rounded,
)


def supports(operation: str, device: torch.device, in_float64: bool) -> bool:
    """Everything on the CPU that float32 can hold."""
    return device.type == "cpu" and not in_float64


mean_magnitudes = partial(statistics.mean_magnitudes, _LOOPS)
smaq_round = partial(smaq.round_trip, _LOOPS)
smaq_clipped = partial(smaq.clipped, _LOOPS)
smaq_counts = partial(smaq.counts, _LOOPS)
smaq_encode = partial(smaq.encode, _LOOPS)
smaq_decode = partial(smaq.decode, _LOOPS)
s2fp8_round = partial(s2fp8.round_trip, _LOOPS)
s2fp8_encode = partial(s2fp8.encode, _LOOPS)
s2fp8_decode = partial(s2fp8.decode, _LOOPS)
