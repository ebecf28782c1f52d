"""What each site of a model becomes in standard ONNX."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qgrad.export.integer_formats import (
    IntegerFormat,
    NoIntegers,
    address_of,
    format_of_activation,
    integers_of_parameter,
    randomness_of,
)
from qgrad.export.onnx_files.graphs import Nodes
from qgrad.nn.products.matmuls import LayerMatmuls
from qgrad.nn.quantizers.quantizer import Quantizer, quantizers_of

USUAL_OPSET = 18
NEWER_OPSET = 21  # the first with 4-bit and 16-bit codes, and with blocks


@dataclass(frozen=True)
class Activation:
    """A QuantizeLinear and a DequantizeLinear."""

    name: str
    format: IntegerFormat

    @property
    def opset(self) -> int:
        """The one that it needs."""
        return USUAL_OPSET if self.format.bits <= 8 else NEWER_OPSET

    def unsigned(self) -> "Activation":
        """With the same values in a uint8, if it has an int8."""
        own = self.format
        if not own.signed or own.bits > 8:
            return self
        return replace(
            self, format=replace(own, low=own.low + 128, high=own.high + 128, zero_point=own.zero_point + 128)
        )

    def write(self, nodes: Nodes, x: str) -> str:
        """Returns the name of the result."""
        format_ = self.format
        dtype = np.dtype(f"{'u' * (not format_.signed)}int{8 if format_.bits <= 8 else 16}")
        if (format_.low, format_.high) != (np.iinfo(dtype).min, np.iinfo(dtype).max):
            ends = (np.float32(end) * np.float32(format_.scale) for end in format_.reach)
            x = nodes.add("Clip", self.name, x, *(nodes.constant(f"{self.name}.end", np.asarray(end)) for end in ends))
        scale = nodes.constant(f"{self.name}.scale", format_.scale.float().numpy())
        zero_point = nodes.constant(f"{self.name}.zero_point", format_.zero_point.numpy().astype(dtype))
        codes = nodes.add("QuantizeLinear", self.name, x, scale, zero_point)
        return nodes.add("DequantizeLinear", self.name, codes, scale, zero_point)


@dataclass(frozen=True)
class Integers:
    """A parameter's codes, and a DequantizeLinear.

    Attributes:
        axis, block: The axis that has several scales, if any, and the length of its blocks, if it has any.
    """

    name: str
    codes: Tensor
    format: IntegerFormat
    axis: int | None
    block: int | None

    @property
    def width(self) -> int:
        """That of the type which holds its codes."""
        return next(bits for bits in (4, 8, 16, 32) if bits >= self.format.bits)

    @property
    def opset(self) -> int:
        """The one that it needs."""
        return USUAL_OPSET if self.block is None and self.width in (8, 32) else NEWER_OPSET

    def write(self, nodes: Nodes, _: str) -> str:
        """Returns the name of the result."""
        format_, options = self.format, {}
        scale, zero_point = (x.expand_as(self.codes) for x in (format_.scale, format_.zero_point))
        if self.axis is None:
            scale, zero_point = (x.flatten()[0] for x in (scale, zero_point))
        elif self.block is None:
            scale, zero_point = (
                x.movedim(self.axis, 0).reshape(x.shape[self.axis], -1)[:, 0] for x in (scale, zero_point)
            )
            options = {"axis": self.axis}
        else:
            firsts = torch.arange(0, self.codes.shape[self.axis], self.block)
            scale, zero_point = (x.index_select(self.axis, firsts) for x in (scale, zero_point))
            options = {"axis": self.axis, "block_size": self.block}
        kind = getattr(nodes.onnx.TensorProto, f"{'U' * (not format_.signed and self.width < 32)}INT{self.width}")
        dtype = nodes.onnx.helper.tensor_dtype_to_np_dtype(kind)
        codes, zeros = (x.int().numpy().astype(dtype) for x in (self.codes, zero_point))
        parts = {"codes": codes, "scale": scale.float().numpy(), "zero_point": zeros}
        own = [nodes.constant(f"{self.name}.{part}", value) for part, value in parts.items()]
        return nodes.add("DequantizeLinear", self.name, *own, **options)


@dataclass(frozen=True)
class Floats:
    """A parameter's coded values."""

    name: str
    values: Tensor
    opset = USUAL_OPSET

    def write(self, nodes: Nodes, _: str) -> str:
        """Returns the name of the result."""
        return nodes.constant(self.name, self.values.float().numpy())


Replacement = Activation | Integers | Floats


class Survey:
    """Watches a pass.

    Attributes:
        replacements: The sites that are not to be traced as they are.
        traced: Those that are, as plain operators.
        obstacles: By each reason, the sites that ONNX cannot express.
    """

    def __init__(self, model: nn.Module) -> None:
        self.replacements: dict[Quantizer, Replacement] = {}
        self.traced: dict[Quantizer, None] = {}
        self.obstacles: dict[str, list[str]] = {}
        self._hooks = [site.register_forward_hook(self._saw) for site in quantizers_of(model)]
        for matmuls in (each for each in model.modules() if isinstance(each, LayerMatmuls) and not each._is_off):
            self._check_matmuls(matmuls)

    def close(self) -> None:
        """Stop watching."""
        for hook in self._hooks:
            hook.remove()

    def _refuse(self, address: str, reason: str) -> None:
        self.obstacles[reason] = list(dict.fromkeys([*self.obstacles.get(reason, []), address]))

    def _check_matmuls(self, matmuls: LayerMatmuls) -> None:
        address = f"{matmuls.path or '(model)'} accumulate"
        if (narrow := matmuls.accumulator_of("output")) is not None:
            self._refuse(
                address, f"ONNX's sums are in float32, not {narrow.codec}. Drop accumulate, or use --format npz."
            )
        if (card := matmuls.card_of("output")) is not None:
            self._refuse(address, f"ONNX's sums are in float32, not those of the {card.name}. Drop accumulate.")
        for site in quantizers_of(matmuls):
            if site.role.endswith(("output.input", "output.weight")):
                self._trace(site)

    def _saw(self, site: Quantizer, args: Any, coded: Tensor) -> None:
        if site.forward_codec is None or site._is_off or site in self.replacements or site in self.traced:
            return
        x, axes = args[0], args[1] if len(args) > 1 else (None, None)
        name = f"{site.path}.{site.parameter_name or site.role}".lstrip(".")
        if reason := randomness_of(site.forward_codec):
            self._refuse(address_of(site), reason)
        elif site.parameter_name is not None:
            self.replacements[site] = self._parameter(site, name, x, axes, coded)
        elif (format_ := _linear_format(site)) is not None:
            self.replacements[site] = Activation(name, format_)
        else:
            self._trace(site)

    def _trace(self, site: Quantizer) -> None:
        codec: Any = site.forward_codec
        self.traced[site] = None
        if reason := randomness_of(codec):
            self._refuse(address_of(site), reason)
        elif codec.fields()["kind"] in ("smaq", "s2fp8"):
            self._refuse(address_of(site), f"{codec} has no form in ONNX's operators. Use int8 or e4m3@tensor.")
        elif codec.has_element_format and codec.element().refines_scales and site.codec_in_force() is codec:
            self._refuse(address_of(site), f"{codec} searches for its scales in each pass. Drop :mse or :four6.")

    def _parameter(self, site: Quantizer, name: str, x: Tensor, axes: Any, coded: Tensor) -> Replacement:
        codec: Any = site.forward_codec
        if not coded.isfinite().all():
            self._refuse(address_of(site), "it is not finite.")
        elif not codec.has_element_format and site.packed is None and not torch.equal(coded, site.code_values(x, axes)):
            self._refuse(address_of(site), f"{codec} gives other values each time. Round to nearest.")
        try:
            codes, format_ = integers_of_parameter(site, x, axes, coded)
        except NoIntegers:
            return Floats(name, coded.clone())
        # DequantizeLinear makes float32s, which a 16-bit model rounds once more.
        is_same = torch.equal((codes - format_.zero_point).float() * format_.scale.float(), coded.float())
        if not is_same or format_.bits + (not format_.signed) > 32 or (format_.bits > 16 and format_.zero_point.any()):
            return Floats(name, coded.clone())
        # A runtime's integer kernels take an int32 bias to count in the sums, whatever its scale says.
        if site.role == "bias" and format_.bits > 16 and not site.counts_in_sums:
            return Floats(name, coded.clone())
        grouping = codec.grouping_of(coded.shape, site.axis_for(codec, axes))
        axis = None if grouping is None else grouping.axis_in(coded.dim())
        if axis is None or grouping.scale == "channel" or (grouping.scale == 1 and coded.dim() == 1):
            return Integers(name, codes, format_, axis, None)
        return Integers(name, codes, format_, axis, min(grouping.scale, coded.shape[axis]))


def _linear_format(site: Quantizer) -> IntegerFormat | None:
    """Its format, if QuantizeLinear codes in the same way."""
    try:
        format_ = format_of_activation(site)
    except NoIntegers:
        return None
    return format_ if format_.bits <= 16 and (format_.rounding, format_.overflow) == ("nearest", "saturate") else None
