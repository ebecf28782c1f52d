"""The coded inputs that compressed-tensors codes alike: FP8, under a scale for each token or for the tensor."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qgrad.codecs import Codec
from qgrad.export.hugging_face.forms import arguments_for
from qgrad.kernels import dispatch
from qgrad.nn.quantizers.quantizer import Quantizer, quantizers_of


@dataclass(frozen=True)
class CodedInput:
    """A Linear's input as compressed-tensors describes it.

    Attributes:
        codec: qgrad's, with its range if that is fixed.
        arguments: What a config group says under `input_activations`.
        tensors: Its scale, if that is fixed.
    """

    codec: Codec
    arguments: dict[str, Any]
    tensors: dict[str, Tensor]


def coded_input(layer: Any) -> CodedInput | None:
    """None unless the layer codes no activation but its input, and that as the format would."""
    parts = (part for part in layer.quantizers.values() if not part._is_off)
    sites = [site for part in parts for site in quantizers_of(part) if site.forward_codec and not site.is_parameter]
    if len(sites) != 1 or "calls" in layer.quantizers:
        return None
    site: Any = sites[0]
    if not _is_plain_fp8(codec := site.forward_codec) or site.axis not in (None, -1):
        return None
    if site.role == "input":
        source = site.observer
        ends = None if source is None else source.range_for(None)
    elif site.role == "output.input" and layer.layer_matmuls.stored_weight_codec(layer.weight) is not None:
        source = site.history
        ends = source.maxima.amax().expand(2, 1) if source is not None and source.maxima.any() else None
    else:
        return None
    if source is None:
        return CodedInput(codec, arguments_for("float", 8, strategy=codec.scale, dynamic=True), {})
    return None if ends is None else _under_a_range(site, ends.detach().cpu())


def _is_plain_fp8(codec: Any) -> bool:
    """The format's integers differ from qgrad's, in their lowest code or in how the largest value rounds."""
    return codec.has_element_format and str(codec) in ("e4m3@token", "e4m3@tensor")


def _under_a_range(site: Quantizer, ends: Tensor) -> CodedInput | None:
    codec: Any = site.forward_codec
    scale = dispatch.find_scales(torch.ones(1).float(), codec.element(), codec.grouping_of((1,), None), ends)[0]
    if not scale > 0:  # the format divides by it
        return None
    return CodedInput(codec.with_range(ends), arguments_for("float", 8, strategy="tensor"), {"input_scale": scale})
