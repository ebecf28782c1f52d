"""Warns where TF32, which keeps 11 of float32's 24 significant bits, would disturb a layer's codecs."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qgrad.common.torch_private import AnyConvolution, run_while_tracing
from qgrad.nn.calls.layer_calls import CALLS
from qgrad.nn.products.matmuls import MATMULS
from qgrad.nn.products.recipes import OPERANDS
from qgrad.nn.quantizers.quantizer import quantizers_of

_TF32_BITS = 11
_OLD_SWITCHES = {"conv": "cudnn", "rnn": "cudnn", "matmul": "cuda.matmul"}
_NEW_SWITCHES = {"conv": "cudnn.conv", "rnn": "cudnn.rnn", "matmul": "cuda.matmul"}

Exposure = tuple[str, str]
"""The kind of a layer's products (conv, rnn or matmul), and what TF32 would disturb in them."""

_told: set[str] = set()
"""The kinds of product that this process has warned of."""


def exposure_of(layer: Any, quantizers: Mapping[str, Any]) -> Exposure | None:
    """What TF32 would disturb in a layer with these `quantizers`, if anything."""
    if (matmuls := quantizers.get(MATMULS)) is not None:
        # Its convolutions are matmuls too. A narrow accumulator forms its own products.
        return None if all(map(matmuls.accumulator_of, OPERANDS)) else ("matmul", f"the matmuls of '{matmuls.path}'")
    kind = _kind_of_product(layer)
    for quantizer in (q for name, each in quantizers.items() if name != CALLS for q in quantizers_of(each)):
        for codec in () if quantizer.counts_in_sums else (quantizer.forward_codec, quantizer.backward_codec):
            if kind is not None and codec is not None and (codec.significant_bits or 0) > _TF32_BITS:
                return kind, f"{codec} in '{quantizer.path}', which resolves {codec.significant_bits}"
    return None


def _kind_of_product(layer: Any) -> str | None:
    if isinstance(layer, AnyConvolution):
        return "conv"
    if isinstance(layer, nn.RNNBase):
        return "rnn"
    return "matmul" if layer.takes_matmuls or isinstance(layer, nn.RNNCellBase | nn.Bilinear) else None


def check_result(result: Any, exposure: Exposure, has_matmuls: bool) -> None:
    """Warn if an exposed layer has just computed `result` in TF32."""
    while isinstance(result, tuple) and result:
        result = result[0]
    # Layers with `matmuls` multiply in float32 even in a 16-bit model, or under autocast.
    if isinstance(result, Tensor) and result.is_cuda and result.dtype.itemsize in ((2, 4) if has_matmuls else (4,)):
        _warn_once(*exposure, result.device.index)


@run_while_tracing
def _warn_once(kind: str, disturbed: str, gpu: int) -> None:
    if kind in _told:
        return
    backends: Any = torch.backends
    if getattr(backends.cuda if kind == "matmul" else backends.cudnn, kind).fp32_precision != "tf32":
        return
    card = torch.cuda.get_device_properties(gpu)
    if card.gcnArchName.startswith(("gfx94", "gfx95")) if torch.version.hip else card.major >= 8:
        _told.add(kind)
        warnings.warn(
            f"This GPU multiplies float32 in TF32, which keeps {_TF32_BITS} significant bits and so disturbs "
            f"{disturbed}. Set torch.backends.{_OLD_SWITCHES[kind]}.allow_tf32 = False or, if you use torch's newer "
            f'switches, torch.backends.{_NEW_SWITCHES[kind]}.fp32_precision = "ieee". On the command line, that is '
            "trainer.tf32=false.",
            stacklevel=1,
        )
